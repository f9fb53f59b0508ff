#include "distributed/health/monitor.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

constexpr std::chrono::milliseconds polling_interval{5};
constexpr double longest_heartbeat_seconds = 0.25;

Notice verdict_of(std::optional<Failure> failure) {
  return {.kind = Notice::Kind::verdict, .failure = std::move(failure)};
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

void Monitor::send_value(int to, const std::string& subject, const std::string& bytes) {
  const std::lock_guard lock(mutex_);
  outbox_.push_back({.kind = Notice::Kind::letter, .to = to, .subject = subject, .bytes = bytes});
}

std::string Monitor::await_value(const std::string& subject) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, polling_interval, [&] { return inbox_.contains(subject); }))
    tracker_->alarm().check();
  return std::move(inbox_.extract(subject).mapped());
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
    send_letters();
    report();
    for (const Link::Message& message : link_->receive(polling_interval)) {
      if (const auto verdict = take(message)) return adopt(*verdict, /*tells_peers=*/link_->rank() == 0);
    }
    // Another rank's own verdict is that rank 0 is silent. If that one wakes up, it must not blame those that left.
    if (const auto verdict = judge()) return adopt(*verdict, /*tells_peers=*/true);
  }
}

void Monitor::adopt(const Notice& verdict, bool tells_peers) {
  verdict_ = verdict.failure;
  if (!tells_peers) return;
  for (const int peer : peers()) link_->send(peer, encode(verdict));
}

void Monitor::send_letters() {
  const std::lock_guard lock(mutex_);
  for (const Notice& letter : std::exchange(outbox_, {})) {
    if (letter.to == link_->rank()) {
      inbox_[letter.subject] = letter.bytes;
      changed_.notify_all();
    } else {
      link_->send(link_->rank() == 0 ? letter.to : 0, encode(letter));
    }
  }
}

void Monitor::report() {
  const bool is_news = !has_reported_end_ && (tracker_->has_returned() || tracker_->alarm().has_rung());
  const double interval = std::min(timeout_seconds_ / 10, longest_heartbeat_seconds);
  if (!is_news && since_report_ && since_report_->seconds() < interval) return;
  has_reported_end_ = has_reported_end_ || is_news;
  since_report_.emplace();
  // Rank 0 only shows that it is alive.
  const std::string bytes = encode(
      link_->rank() == 0 ? Notice() : Notice{.status = tracker_->status(), .failure = tracker_->alarm().failure()});
  for (const int peer : peers()) link_->send(peer, bytes);
}

std::optional<Notice> Monitor::take(const Link::Message& message) {
  if (!message.bytes) {
    const std::string how = describe_end_ ? describe_end_(message.from) : "its connection closed";
    return verdict_of(Failure{Failure::Kind::lost_rank, text("rank {} died: {}", message.from, how)});
  }
  silences_.at(message.from) = Stopwatch();
  Notice notice = decode_notice(*message.bytes);
  if (notice.kind == Notice::Kind::verdict || notice.failure) return verdict_of(notice.failure);
  if (notice.kind == Notice::Kind::letter) {
    send_value(notice.to, notice.subject, notice.bytes);
  } else {
    statuses_[message.from] = std::move(notice.status);
  }
  return std::nullopt;
}

std::optional<Notice> Monitor::judge() {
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
