#include "distributed/collectives/pending_work.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera::detail {
namespace {

constexpr int64_t description_bytes = 128;

/// `bytes`, padded with zeros, in host memory that no allocator counts.
Array host_array(std::string bytes, int64_t size) {
  bytes.resize(size);
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return {std::make_shared<Storage>(owner->data(), owner->size(), Device::cpu(), owner), DType::u8, {size}, {1}};
}

std::string description_at(const Array& texts, int64_t index) {
  const char* start = texts.data<char>() + index * description_bytes;
  return {start, strnlen(start, description_bytes)};
}

CollectiveCall gather_call(const std::string& name, int64_t bytes) {
  return {.kind = CollectiveKind::all_gather, .name = name, .count = bytes};
}

/// All members are known to be making an uneven all-to-all. Returns the mismatch, if any.
std::string compare_splits(const std::shared_ptr<Communicator>& group, const CollectiveCall& call, int64_t sequence) {
  const int size = group->size();
  std::vector<int64_t> counts = call.input_counts;
  counts.insert(counts.end(), call.output_counts.begin(), call.output_counts.end());
  const auto bytes = static_cast<int64_t>(counts.size() * sizeof(int64_t));
  const Array own = host_array({reinterpret_cast<const char*>(counts.data()), static_cast<size_t>(bytes)}, bytes);
  const Array all = host_array({}, bytes * size);
  PendingWork(group, gather_call(text("the check of {}'s sizes, an all_gather", call.name), bytes), own, all).wait();

  std::vector<Call> calls(size, Call{call});
  for (int member = 0; member < size; ++member) {
    std::memcpy(counts.data(), all.data<char>() + member * bytes, bytes);
    calls[member].input_counts.assign(counts.begin(), counts.begin() + size);
    calls[member].output_counts.assign(counts.begin() + size, counts.end());
  }
  return describe_split_mismatch(group->members().ranks, calls, sequence);
}

void compare_across_ranks(const std::shared_ptr<Communicator>& group, const CollectiveCall& call) {
  const Array texts = host_array({}, description_bytes * group->size());
  const Array own = host_array(describe(call), description_bytes);
  const std::string name = text("the check of {}, an all_gather", describe(call));
  PendingWork(group, gather_call(name, description_bytes), own, texts).wait();
  std::vector<std::string> calls(group->size());
  for (int member = 0; member < group->size(); ++member) calls[member] = description_at(texts, member);
  const int64_t sequence = group->next_checked_call();
  std::string mismatch = describe_mismatch(group->members().ranks, calls, sequence);
  if (mismatch.empty() && call.kind == CollectiveKind::uneven_all_to_all)
    mismatch = compare_splits(group, call, sequence);
  if (!mismatch.empty()) group->tracker().alarm().fail(mismatch);
}

}  // namespace

PendingWork::PendingWork(std::shared_ptr<Communicator> group, const CollectiveCall& call, Array input, Array output)
    : group_(std::move(group)), call_{call}, input_(std::move(input)), output_(std::move(output)) {
  group_->tracker().alarm().check();
  const Device device = group_->buffer_device();
  if (!device.is_meta()) {
    const bool in_place = input_.defined() && output_.defined() && input_.storage() == output_.storage() &&
                          input_.offset() == output_.offset() && input_.numel() == output_.numel();
    input_ = to_device(input_, device);
    if (output_.defined() && output_.device() != device) {
      destination_ = output_;
      output_ = in_place ? input_ : Array::empty(output_.shape(), output_.dtype(), device);
    }
  }
  launch(op::Collective{.call = call, .group = group_, .state = state_, .input = input_, .output = output_});
}

void PendingWork::follow(std::unique_ptr<PendingWork> heading, Array text) {
  heading_ = std::move(heading);
  heading_text_ = std::move(text);
}

void PendingWork::compare_heading() const {
  const std::string mismatch = describe_mismatch(
      state_->ticket.channel->ranks, {description_at(heading_text_, 0), describe(call_)}, state_->ticket.sequence / 2);
  if (!mismatch.empty()) group_->tracker().alarm().fail(mismatch);
}

bool PendingWork::wait_until(Clock::time_point deadline) {
  if (!finish(deadline)) return false;
  if (const auto note = std::exchange(after_waiting_, nullptr)) note();
  return true;
}

bool PendingWork::finish(Clock::time_point deadline) {
  const graphs::Pause recorded_as_a_whole;
  if (heading_ != nullptr) {
    if (!heading_->wait_until(deadline)) return false;
    compare_heading();
  }
  if (state_->request != nullptr) {
    const CallTracker::Waiting waiting(group_->tracker(), state_->ticket, call_);
    if (!state_->request->wait(deadline)) return false;
    state_->request.reset();
  }
  if (!destination_.defined()) return true;
  copy_into(destination_, output_);
  // A failure also ends a GPU's wait, with nothing in the output.
  return !group_->tracker().alarm().has_rung();
}

void PendingWork::wait() {
  if (!wait_until(Clock::time_point::max())) group_->tracker().alarm().check();
}

void PendingWork::drop() {
  const bool is_unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  if (!is_unwinding && !is_stored_) {
    wait();
    return;
  }
  CallTracker& tracker = group_->tracker();
  try {
    // The others may be waiting for a call that this rank will now never make, and cannot hear why until it has
    // unwound. But where all ranks throw and recover alike, the call should finish.
    const auto patience = std::chrono::seconds(tracker.has_abandoned_work ? 0 : 1);
    if (!wait_until(is_unwinding ? Clock::now() + patience : Clock::time_point::max()))
      tracker.has_abandoned_work = true;
  } catch (...) {
    tracker.alarm().ring(Failure::of_current_exception(group_->members().ranks[group_->rank()]));
  }
}

std::unique_ptr<PendingWork> start_call(const std::shared_ptr<Communicator>& group, const CollectiveCall& call,
                                        const Array& input, const Array& output) {
  const bool checks = group->tracker().checks_calls && !group->compares_calls();
  if (!checks || !call.is_message()) {
    if (checks) compare_across_ranks(group, call);
    return std::make_unique<PendingWork>(group, call, input, output);
  }
  const bool sends = call.kind == CollectiveKind::send;
  const Array description = host_array(describe(call), description_bytes);
  auto heading = std::make_unique<PendingWork>(
      group, CollectiveCall{.kind = call.kind, .name = call.name, .count = description_bytes, .peer = call.peer},
      sends ? description : Array(), sends ? Array() : description);
  auto message = std::make_unique<PendingWork>(group, call, input, output);
  message->follow(std::move(heading), description);
  return message;
}

std::unique_ptr<PendingWork> start_counted_call(const std::shared_ptr<Communicator>& group, const CollectiveCall& call,
                                                const Array& input, const Array& output) {
  const graphs::Pause recorded_as_a_whole;
  group->tracker().sent_bytes += sent_bytes(call, group->rank(), group->size());
  return start_call(group, call, input, output);
}

std::vector<std::string> gather_bytes(const std::shared_ptr<Communicator>& group, const char* name,
                                      const std::string& bytes) {
  std::vector<std::string> gathered(group->size(), bytes);
  if (group->size() == 1 || group->members().device.is_meta()) return gathered;
  const auto gather = [&](const std::string& part, int64_t size) {
    Array whole = host_array({}, size * group->size());
    start_call(group, gather_call(name, size), host_array(part, size), whole)->wait();
    return whole;
  };

  std::vector<int64_t> sizes(group->size(), std::ssize(bytes));
  const Array all_sizes = gather({reinterpret_cast<const char*>(sizes.data()), sizeof(int64_t)}, sizeof(int64_t));
  std::memcpy(sizes.data(), all_sizes.data(), all_sizes.nbytes());
  const int64_t longest = *std::max_element(sizes.begin(), sizes.end());
  if (longest == 0) return gathered;
  const Array whole = gather(bytes, longest);
  for (int member = 0; member < group->size(); ++member) {
    gathered[member].assign(whole.data<char>() + member * longest, sizes[member]);
  }
  return gathered;
}

}  // namespace tessera::detail
