#include "distributed/collectives/mpi/engine.h"

#include <algorithm>
#include <array>
#include <set>
#include <thread>
#include <utility>

#include "core/errors/fail.h"

namespace tessera::detail::mpi {
namespace {

constexpr int link_tag = 0;
/// MPI counts are 32-bit.
constexpr size_t largest_message = size_t{1} << 30U;
constexpr std::chrono::milliseconds busy_interval{1};

/// MPI may still read or write the memory of requests that a failure left unfinished.
template <class T>
void keep_forever(std::list<T>& items) {
  static std::list<T>& kept = *new std::list<T>;
  kept.splice(kept.end(), items);
}

}  // namespace

void check(int status, const char* what) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail<dist::CommunicationError>("{}: {}", what, reason.data());
}

Engine::Engine(MPI_Comm communicator, int rank, int size, std::function<void(bool)> on_close)
    : Link(rank, size), communicator_(communicator), on_close_(std::move(on_close)), next_tags_(size, link_tag + 1) {}

void Engine::send(int to, const std::string& bytes) {
  const std::lock_guard lock(mutex_);
  Pending& message = outgoing_.emplace_back(Pending{to, bytes});
  check(MPI_Isend(message.bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, to, link_tag, communicator_,
                  &message.request),
        "MPI_Isend");
}

// An error is left to show as silence, which names the rank.
bool Engine::Pending::is_done() {
  int is_over = 0;
  return MPI_Test(&request, &is_over, MPI_STATUS_IGNORE) == MPI_SUCCESS && is_over != 0;
}

bool Engine::flush_outgoing() {
  outgoing_.remove_if([](Pending& message) { return message.is_done(); });
  return outgoing_.empty();
}

std::vector<Link::Message> Engine::receive(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  advance();
  flush_outgoing();
  std::vector<Message> messages;
  while (true) {
    int has_arrived = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, link_tag, communicator_, &has_arrived, &status), "MPI_Iprobe");
    if (has_arrived == 0) break;
    int count = 0;
    MPI_Get_count(&status, MPI_BYTE, &count);
    Pending& message = incoming_.emplace_back(Pending{status.MPI_SOURCE, std::string(count, '\0')});
    check(MPI_Irecv(message.bytes.data(), count, MPI_BYTE, message.peer, link_tag, communicator_, &message.request),
          "MPI_Irecv");
  }
  for (; !incoming_.empty() && incoming_.front().is_done(); incoming_.pop_front()) {
    messages.push_back({incoming_.front().peer, std::move(incoming_.front().bytes)});
  }
  if (!active_.empty()) patience = std::min(patience, busy_interval);
  lock.unlock();
  if (messages.empty()) std::this_thread::sleep_for(patience);
  return messages;
}

void Engine::close(bool is_intact) {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  const Clock::time_point deadline = Clock::now() + closing_patience;
  while (!flush_outgoing() && Clock::now() < deadline) std::this_thread::sleep_for(busy_interval);
  keep_forever(active_);
  keep_forever(outgoing_);
  keep_forever(incoming_);
  // The communicator is not freed: one that took over its identity could be handed this job's unread messages.
  on_close_(is_intact);
}

int Engine::reserve_tags(int peer, int count) {
  const std::lock_guard lock(mutex_);
  return std::exchange(next_tags_[peer], next_tags_[peer] + count);
}

void Engine::post(Transfer& transfer, std::span<const Parcel> parcels) {
  for (const Parcel& parcel : parcels) {
    const size_t end = std::max<size_t>(parcel.bytes, parcel.travels_empty ? 1 : 0);
    for (size_t offset = 0; offset < end; offset += largest_message) {
      const auto count = static_cast<int>(std::min(largest_message, parcel.bytes - offset));
      MPI_Request* request = &transfer.requests.emplace_back(MPI_REQUEST_NULL);
      transfer.expected_bytes.push_back(parcel.is_send ? -1 : count);
      if (parcel.is_send) {
        check(MPI_Isend(parcel.source + offset, count, MPI_BYTE, parcel.peer, parcel.tag, communicator_, request),
              "MPI_Isend");
      } else {
        check(MPI_Irecv(parcel.target + offset, count, MPI_BYTE, parcel.peer, parcel.tag, communicator_, request),
              "MPI_Irecv");
      }
    }
  }
}

bool Engine::round_is_over(Transfer& transfer) {
  std::vector<MPI_Status> statuses(transfer.requests.size());
  int is_over = 0;
  const int result =
      MPI_Testall(static_cast<int>(statuses.size()), transfer.requests.data(), &is_over, statuses.data());
  if (result == MPI_SUCCESS && is_over == 0) return false;
  if (result != MPI_ERR_IN_STATUS) check(result, "MPI_Testall");
  for (size_t index = 0; index < statuses.size(); ++index) {
    const MPI_Status& status = statuses[index];
    int error = MPI_SUCCESS;
    if (result != MPI_SUCCESS) MPI_Error_class(status.MPI_ERROR, &error);
    if (error == MPI_ERR_PENDING) continue;
    if (error != MPI_ERR_TRUNCATE) check(error, "MPI_Testall");
    if (transfer.expected_bytes[index] < 0) continue;
    int count = 0;
    MPI_Get_count(&status, MPI_BYTE, &count);
    if (error == MPI_ERR_TRUNCATE || count != transfer.expected_bytes[index]) {
      fail("rank {} made a mismatched call, of another size; check_collectives names both", status.MPI_SOURCE);
    }
  }
  transfer.requests.clear();
  transfer.expected_bytes.clear();
  return true;
}

void Engine::advance() {
  if (is_closed_) return;
  // Messages are matched by their order, so a channel's second rounds start in the order of its calls.
  std::set<const Channel*> held_up;
  for (const auto& transfer : active_) {
    if (transfer->alarm->has_rung()) break;
    try {
      if (!transfer->is_in_second_round) {
        if (!round_is_over(*transfer) || held_up.contains(transfer->channel)) {
          if (!transfer->second_round.empty()) held_up.insert(transfer->channel);
          continue;
        }
        if (transfer->after_first_round) transfer->after_first_round();
        transfer->is_in_second_round = true;
        post(*transfer, transfer->second_round);
      }
      transfer->is_done = round_is_over(*transfer);
    } catch (const Error& error) {
      transfer->alarm->ring(
          {.message = text("rank {} failed in {}: {}", rank(), describe(transfer->call), error.what())});
    }
  }
  active_.remove_if([](const auto& transfer) { return transfer->is_done; });
}

void Engine::start(const std::shared_ptr<Transfer>& transfer) {
  const std::lock_guard lock(mutex_);
  if (is_closed_) transfer->alarm->check();
  active_.push_back(transfer);
  post(*transfer, transfer->first_round);
}

bool Engine::poll(const Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!transfer.is_done) advance();
  return transfer.is_done;
}

}  // namespace tessera::detail::mpi
