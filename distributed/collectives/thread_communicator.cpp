#include "distributed/collectives/thread_communicator.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include "distributed/collectives/combine.h"

// Posting only leaves pointers at a meeting. Once every member has, whoever waits moves the data for all, a slice at a
// time, so waiting ranks share the work and no rank depends on another's waiting.
namespace tessera::detail {
namespace {

constexpr int64_t slice_elements = int64_t{1} << 16;

struct Meeting {
  std::vector<Call> calls;  ///< In the order of the channel's ranks.
  size_t arrived = 0;
  int64_t slices = -1;  ///< Set when all have arrived, and agree.
  int64_t elements = 0;
  int64_t claimed = 0;
  int64_t finished = 0;
  std::condition_variable changed;
  /// Of members that left without waiting.
  std::vector<Array> abandoned;
};

/// The elements in the longest slice of any rank.
int64_t longest_count(const std::vector<Call>& calls) {
  int64_t longest = calls.front().count;
  for (const Call& call : calls) {
    for (const int64_t count : call.input_counts) longest = std::max(longest, count);
  }
  return longest;
}

/// Copies bytes `begin` to `end` of what each rank has for each other, as far as it has them.
void exchange_parts(const std::vector<Call>& calls, size_t begin, size_t end) {
  const auto size = static_cast<int>(calls.size());
  // Where the next rank's part goes, in each output.
  std::vector<size_t> filled(size);
  for (const Call& sender : calls) {
    const std::vector<MemberPart> parts = input_parts(sender, size);
    for (int to = 0; to < size; ++to) {
      const auto [offset, bytes] = parts[to];
      const size_t place = std::exchange(filled[to], filled[to] + bytes);
      if (bytes <= begin || calls[to].output + place == sender.input + offset) continue;
      std::memcpy(calls[to].output + place + begin, sender.input + offset + begin, std::min(bytes, end) - begin);
    }
  }
}

/// Moves elements `begin` to `end` of every rank's slice.
void move_data(const std::vector<Call>& calls, int64_t begin, int64_t end) {
  const Call& first = calls.front();
  const size_t width = element_size(first.dtype);
  const auto at = [&](auto* data, size_t slice) { return data + slice * first.bytes() + begin * width; };
  const auto copy = [&](std::byte* to, const std::byte* from) {
    if (to != from) std::memcpy(to, from, (end - begin) * width);
  };
  const auto reduce = [&](const Call& receiver, size_t slice) {
    std::vector<const std::byte*> inputs(calls.size());
    for (size_t rank = 0; rank < calls.size(); ++rank) inputs[rank] = at(calls[rank].input, slice);
    combine(inputs, at(receiver.output, 0), end - begin, first.dtype, first.reduction);
  };

  switch (first.kind) {
    case CollectiveKind::all_reduce:
      reduce(first, 0);
      for (const Call& call : calls) copy(at(call.output, 0), at(first.output, 0));
      break;
    case CollectiveKind::reduce:
      reduce(calls[first.peer], 0);
      break;
    case CollectiveKind::broadcast:
      for (const Call& call : calls) {
        if (call.output != nullptr) copy(at(call.output, 0), at(calls[first.peer].input, 0));
      }
      break;
    case CollectiveKind::reduce_scatter:
      for (size_t rank = 0; rank < calls.size(); ++rank) reduce(calls[rank], rank);
      break;
    case CollectiveKind::all_gather:
    case CollectiveKind::all_to_all:
    case CollectiveKind::uneven_all_to_all:
      exchange_parts(calls, begin * width, end * width);
      break;
    default:
      copy(at(calls.back().output, 0), at(first.input, 0));
  }
}

}  // namespace

class ThreadHub {
 public:
  explicit ThreadHub(std::chrono::microseconds longest_delay) : longest_delay_(longest_delay) {}

  Alarm& alarm() { return alarm_; }

  std::shared_ptr<Meeting> arrive(const Call& call, const Ticket& ticket, size_t place) {
    delay();
    const std::vector<int>& ranks = ticket.channel->ranks;
    std::unique_lock lock(mutex_);
    const auto entry = gathering_.try_emplace({ticket.channel->name, ticket.sequence}).first;
    if (entry->second == nullptr) entry->second = std::make_shared<Meeting>();
    std::shared_ptr<Meeting> meeting = entry->second;
    meeting->calls.resize(ranks.size());
    meeting->calls[place] = call;
    if (++meeting->arrived < ranks.size()) return meeting;

    std::vector<std::string> calls(ranks.size());
    std::transform(meeting->calls.begin(), meeting->calls.end(), calls.begin(), describe);
    std::string mismatch = describe_mismatch(ranks, calls, ticket.sequence);
    if (mismatch.empty() && call.kind == CollectiveKind::uneven_all_to_all)
      mismatch = describe_split_mismatch(ranks, meeting->calls, ticket.sequence);
    if (!mismatch.empty()) {
      lock.unlock();
      alarm_.fail(mismatch);
    }
    gathering_.erase(entry);
    meeting->elements = longest_count(meeting->calls);
    meeting->slices = (meeting->elements + slice_elements - 1) / slice_elements;
    meeting->changed.notify_all();
    return meeting;
  }

  bool wait(Meeting& meeting, Clock::time_point deadline) {
    delay();
    std::unique_lock lock(mutex_);
    while (meeting.slices < 0) {
      if (alarm_.has_rung() || meeting.changed.wait_until(lock, deadline) == std::cv_status::timeout) return false;
    }
    while (meeting.claimed < meeting.slices) {
      const int64_t begin = meeting.claimed++ * slice_elements;
      lock.unlock();
      delay();
      move_data(meeting.calls, begin, std::min(begin + slice_elements, meeting.elements));
      lock.lock();
      if (++meeting.finished == meeting.slices) meeting.changed.notify_all();
    }
    meeting.changed.wait(lock, [&] { return meeting.finished == meeting.slices; });
    return true;
  }

  void abandon(Meeting& meeting, const std::vector<Array>& arrays) {
    const std::lock_guard lock(mutex_);
    meeting.abandoned.insert(meeting.abandoned.end(), arrays.begin(), arrays.end());
  }

 private:
  void delay() const {
    if (longest_delay_.count() == 0) return;
    thread_local std::minstd_rand random(std::random_device{}());
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (longest_delay_.count() + 1)));
  }

  void wake_all() {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, meeting] : gathering_) meeting->changed.notify_all();
  }

  std::chrono::microseconds longest_delay_;
  std::mutex mutex_;
  std::map<std::pair<std::string, int64_t>, std::shared_ptr<Meeting>> gathering_;
  Alarm alarm_{[this] { wake_all(); }};
};

namespace {

class ThreadRequest final : public Request {
 public:
  ThreadRequest(std::shared_ptr<ThreadHub> hub, std::shared_ptr<Meeting> meeting, const Launch& work)
      : hub_(std::move(hub)), meeting_(std::move(meeting)), arrays_(operands_of(work)) {}
  ~ThreadRequest() override {
    if (!is_done_) hub_->abandon(*meeting_, arrays_);
  }

  bool wait(Clock::time_point deadline) override {
    is_done_ = hub_->wait(*meeting_, deadline);
    return is_done_;
  }

 private:
  std::shared_ptr<ThreadHub> hub_;
  std::shared_ptr<Meeting> meeting_;
  std::vector<Array> arrays_;
  bool is_done_ = false;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<ThreadHub> hub, Membership members)
      : Communicator(std::move(members)), hub_(std::move(hub)) {}

  Device buffer_device() const override { return Device::cpu(); }
  bool compares_calls() const override { return true; }

  std::unique_ptr<Request> post(const Call& call, const Ticket& ticket, const Launch& work) override {
    return std::make_unique<ThreadRequest>(hub_, hub_->arrive(call, ticket, place_in_channel(call)), work);
  }

  std::shared_ptr<Communicator> open_subgroup(Membership members) override {
    return open_thread_group(hub_, std::move(members));
  }

 private:
  std::shared_ptr<ThreadHub> hub_;
};

}  // namespace

std::shared_ptr<ThreadHub> make_thread_hub(std::chrono::microseconds longest_delay) {
  return std::make_shared<ThreadHub>(longest_delay);
}

std::shared_ptr<Alarm> alarm_of(const std::shared_ptr<ThreadHub>& hub) { return {hub, &hub->alarm()}; }

std::shared_ptr<Communicator> open_thread_group(std::shared_ptr<ThreadHub> hub, Membership members) {
  return std::make_shared<ThreadCommunicator>(std::move(hub), std::move(members));
}

}  // namespace tessera::detail
