#include "distributed/health/monitor.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "core/errors/fail.h"

namespace tessera::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, kind, message)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankStatus::Wait, channel, ranks, sequence, call, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankStatus, posted, waits, has_returned)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ControlMessage, kind, status, to, key, bytes)

namespace {

constexpr std::chrono::milliseconds polling_interval{5};
constexpr double longest_heartbeat_seconds = 0.25;

// The format is CBOR, because values and error messages need not be UTF-8.
std::string encode(const ControlMessage& message) {
  nlohmann::json object = message;
  if (message.failure) object["failure"] = *message.failure;
  std::string bytes;
  nlohmann::json::to_cbor(object, bytes);
  return bytes;
}

ControlMessage decode_control_message(const std::string& bytes) {
  const auto object = nlohmann::json::from_cbor(bytes);
  auto message = object.get<ControlMessage>();
  if (object.contains("failure")) message.failure = object["failure"].get<Failure>();
  return message;
}

ControlMessage verdict_of(std::optional<Failure> failure) {
  return {.kind = ControlMessage::Kind::verdict, .failure = std::move(failure)};
}

}  // namespace

Monitor::Monitor(std::shared_ptr<Link> link, std::shared_ptr<CallTracker> tracker, double timeout_seconds,
                 DescribeEnd describe_end)
    : link_(std::move(link)),
      tracker_(std::move(tracker)),
      timeout_seconds_(timeout_seconds),
      describe_end_(std::move(describe_end)),
      statuses_(link_->size()),
      silences_(link_->size()),
      thread_([this] { run(); }) {}

Monitor::~Monitor() { await_verdict(); }

void Monitor::send_value(int to, const std::string& key, const std::string& bytes) {
  const std::lock_guard lock(mutex_);
  outbox_.push_back({.kind = ControlMessage::Kind::value, .to = to, .key = key, .bytes = bytes});
}

std::string Monitor::await_value(const std::string& key) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, polling_interval, [&] { return inbox_.contains(key); })) tracker_->alarm().check();
  return std::move(inbox_.extract(key).mapped());
}

std::optional<Failure> Monitor::await_verdict() {
  {
    const std::lock_guard lock(mutex_);
    rank_has_ended_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  return verdict_;
}

std::vector<int> Monitor::peers() const {
  if (link_->rank() != 0) return {0};
  std::vector<int> others(link_->size() - 1);
  std::iota(others.begin(), others.end(), 1);
  return others;
}

void Monitor::run() {
  try {
    reach_verdict();
    if (verdict_) tracker_->alarm().ring(*verdict_);
    link_->close(!verdict_ || verdict_->kind != Failure::Kind::lost_rank);
  } catch (const std::exception& error) {
    if (!verdict_) {
      verdict_ = {Failure::Kind::lost_rank, text("rank {} lost touch with the job: {}", link_->rank(), error.what())};
    }
    tracker_->alarm().ring(*verdict_);
  }
  if (!verdict_) return;
  std::unique_lock lock(mutex_);
  for (const Stopwatch delay; !rank_has_ended_; changed_.wait_for(lock, polling_interval)) {
    if (delay.seconds() > grace_seconds(timeout_seconds_)) end_process(*verdict_);
  }
}

void Monitor::reach_verdict() {
  while (true) {
    deliver_values();
    send_heartbeat();
    for (const Link::Message& received : link_->receive(polling_interval)) {
      if (const auto verdict = handle(received)) return adopt(*verdict, /*tells_peers=*/link_->rank() == 0);
    }
    // Another rank's own verdict is that rank 0 is silent. If that one wakes up, it must not blame those that left.
    if (const auto verdict = decide()) return adopt(*verdict, /*tells_peers=*/true);
  }
}

void Monitor::adopt(const ControlMessage& verdict, bool tells_peers) {
  verdict_ = verdict.failure;
  if (!tells_peers) return;
  for (const int peer : peers()) link_->send(peer, encode(verdict));
}

void Monitor::deliver_values() {
  const std::lock_guard lock(mutex_);
  for (const ControlMessage& value : std::exchange(outbox_, {})) {
    if (value.to == link_->rank()) {
      inbox_[value.key] = value.bytes;
      changed_.notify_all();
    } else {
      link_->send(link_->rank() == 0 ? value.to : 0, encode(value));
    }
  }
}

void Monitor::send_heartbeat() {
  const bool is_news = !has_reported_end_ && (tracker_->has_returned() || tracker_->alarm().has_rung());
  const double interval = std::min(timeout_seconds_ / 10, longest_heartbeat_seconds);
  if (!is_news && since_heartbeat_ && since_heartbeat_->seconds() < interval) return;
  has_reported_end_ = has_reported_end_ || is_news;
  since_heartbeat_.emplace();
  // Rank 0 only shows that it is alive.
  const std::string bytes =
      encode(link_->rank() == 0 ? ControlMessage()
                                : ControlMessage{.status = tracker_->status(), .failure = tracker_->alarm().failure()});
  for (const int peer : peers()) link_->send(peer, bytes);
}

std::optional<ControlMessage> Monitor::handle(const Link::Message& received) {
  if (!received.bytes) {
    const std::string how = describe_end_ ? describe_end_(received.from) : "its connection closed";
    return verdict_of(Failure{Failure::Kind::lost_rank, text("rank {} died: {}", received.from, how)});
  }
  silences_.at(received.from) = Stopwatch();
  ControlMessage message = decode_control_message(*received.bytes);
  if (message.kind == ControlMessage::Kind::verdict || message.failure) return verdict_of(message.failure);
  if (message.kind == ControlMessage::Kind::value) {
    send_value(message.to, message.key, message.bytes);
  } else {
    statuses_[received.from] = std::move(message.status);
  }
  return std::nullopt;
}

std::optional<ControlMessage> Monitor::decide() {
  for (const int peer : peers()) statuses_[peer].silent_seconds = silences_[peer].seconds();
  if (link_->rank() == 0) {
    if (const auto failure = tracker_->alarm().failure()) return verdict_of(failure);
    statuses_.front() = tracker_->status();
  }
  if (const auto failure = diagnose(statuses_, timeout_seconds_)) return verdict_of(failure);
  const auto has_returned = [](const RankStatus& status) { return status.has_returned; };
  if (std::all_of(statuses_.begin(), statuses_.end(), has_returned)) return verdict_of(std::nullopt);
  return std::nullopt;
}

}  // namespace tessera::detail
