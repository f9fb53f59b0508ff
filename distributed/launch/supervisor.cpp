#include "distributed/launch/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>
#include <utility>
#include <vector>

#include "core/errors/fail.h"
#include "distributed/health/call_tracker.h"
#include "distributed/launch/held_folders.h"
#include "distributed/launch/job_record.h"
#include "distributed/launch/processes.h"
#include "distributed/launch/relaunch.h"
#include "distributed/launch/signal_relay.h"

namespace tessera::detail {
namespace {

using AttemptPhase = AttemptRecord::Phase;

constexpr int watching_milliseconds = 50;
constexpr int reaping_milliseconds = 2;
constexpr double seconds_to_reap_in_haste = 1;

/// Ranks that wait for a stalled one can name it, so they get the time to do that first.
double hang_seconds(double timeout_seconds) { return (1.1 * timeout_seconds) + 1; }

void tell_user(const std::string& message) {
  // On a terminal, a progress bar leaves its line open.
  const char* start = isatty(STDERR_FILENO) != 0 ? "\n" : "";
  static_cast<void>(std::fputs(text("{}{}: {}\n", start, program_invocation_short_name, message).c_str(), stderr));
}

/// A program may catch the failure of a call that its supervisor gave up on, and make another. That call's attempts
/// start from `main` too, so they must get past the first call in the same way, without running its job again.
class AbandonedCalls {
 public:
  static void add(const Failure& failure) {
    notes().emplace(key_of(notes().size()), static_cast<char>(failure.kind) + failure.message);
  }

  /// Throws the failure of the attempt's next call, if there is one.
  static void repeat_next() {
    static std::atomic<size_t> repeated = 0;
    const std::optional<std::string> note = job_note(key_of(repeated));
    if (!note) return;
    ++repeated;
    Failure{static_cast<Failure::Kind>(note->front()), note->substr(1)}.raise();
  }

  static std::map<std::string, std::string>& notes() {
    static std::map<std::string, std::string> failures;
    return failures;
  }

 private:
  static std::string key_of(size_t call) { return text("failure of call {}", call); }
};

/// The children of a supervisor. While it lives, they include the processes that a dead attempt has left.
class Descendants {
 public:
  Descendants() : unrelated_(children_of(getpid())) {
    prctl(PR_GET_CHILD_SUBREAPER, &was_subreaper_);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
  }
  ~Descendants() { prctl(PR_SET_CHILD_SUBREAPER, was_subreaper_); }
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;

  /// Kills and reaps them. Returns false if some are left after `seconds`, or after a second request to stop.
  bool end_all(double seconds) const {
    for (const Stopwatch waited; kill_once(); SignalRelay::pause(reaping_milliseconds)) {
      if (waited.seconds() > (SignalRelay::second_request() == 0 ? seconds : seconds_to_reap_in_haste)) return false;
    }
    return true;
  }

 private:
  /// Returns whether there were any.
  bool kill_once() const {
    bool has_found = false;
    for (const pid_t child : children_of(getpid())) {
      if (std::ranges::count(unrelated_, child) > 0) continue;
      // A child that has not been reaped keeps its id, so the signal cannot hit another process.
      const pid_t reaped = waitpid(child, nullptr, WNOHANG);
      if (reaped == 0) kill(child, SIGKILL);
      has_found = has_found || reaped >= 0;
    }
    return has_found;
  }

  std::vector<pid_t> unrelated_;
  int was_subreaper_ = 0;
};

class Supervisor {
 public:
  explicit Supervisor(const SupervisorOptions& options) : timeout_seconds_(options.timeout_seconds) {
    record_->policy = RestartPolicy(options.max_restarts);
    for (const auto& [key, value] : options.notes) record_->notes.add(key, value);
    for (const auto& [key, value] : AbandonedCalls::notes()) record_->notes.add(key, value);
    flush_standard_streams();
  }

  [[noreturn]] void run() {
    while (true) {
      start_attempt();
      const std::optional<int> status = await_exit();
      const Failure failure = status ? failure_of_exit(*status) : failure_of_hang();
      clear_up_after(failure);
      const Incident incident = record_->attempt.incident();
      if (const auto refusal = record_->refusal(incident)) give_up(failure, *refusal);
      RestartPolicy& policy = record_->policy;
      policy.note_restart(incident);
      tell_user(text("restart {} of {}{}: {}", policy.restarts(), policy.max_restarts(),
                     incident.step ? text(", after step {}", *incident.step) : "", failure.message));
    }
  }

 private:
  void start_attempt() {
    std::construct_at(&record_->attempt);
    record_->timeout_seconds = timeout_seconds_;
    // If the input is a file, each attempt reads the same from it.
    if (input_offset_ >= 0) lseek(STDIN_FILENO, input_offset_, SEEK_SET);
    child_ = signals_.start_child(record_.variable());
    if (child_ < 0) fail_with_errno("start");
  }

  /// Returns the attempt's status, or nothing if it hangs.
  std::optional<int> await_exit() {
    for (Stopwatch idle;; SignalRelay::pause(watching_milliseconds)) {
      signals_.forward(child_);
      look_around();
      int status = 0;
      const pid_t ended = waitpid(child_, &status, WNOHANG);
      if (ended < 0) fail_with_errno("wait for");
      if (ended > 0) return status;
      if (is_at_work()) idle = Stopwatch();
      if (idle.seconds() > hang_seconds(record_->timeout_seconds)) return std::nullopt;
    }
  }

  void look_around() {
    if (const int number = SignalRelay::second_request(); number != 0) end_all_by(number);
    record_->is_asked_to_stop = signals_.is_asked_to_stop();
    folders_.update(record_->notes);
  }

  bool is_at_work() {
    const AttemptPhase phase = record_->attempt.phase;
    if (record_->attempt.heartbeat.exchange(false)) return true;
    if (phase == AttemptPhase::returned) return !process_status(child_).is_stopped;
    if (phase != AttemptPhase::starting) return false;
    const int64_t ticks = process_status(child_).cpu_ticks;
    return std::exchange(cpu_ticks_, ticks) != ticks;
  }

  /// If the attempt did not fail, this process ends as it did.
  Failure failure_of_exit(int status) {
    AttemptRecord& attempt = record_->attempt;
    const AttemptPhase phase = attempt.phase;
    Failure death{Failure::Kind::lost_rank, text("the job's process died: {}", describe_exit(status))};
    if (phase == AttemptPhase::failed) return attempt.failure().value_or(death);
    if (WIFSIGNALED(status)) {
      const int number = WTERMSIG(status);
      if (number == SIGKILL) {
        attempt.is_hit_from_outside = true;
      } else if (phase == AttemptPhase::returned || SignalRelay::is_deliberate(number)) {
        end_all_by(number);
      }
      return death;
    }
    if (phase != AttemptPhase::running || WEXITSTATUS(status) == 0) flush_and_exit(WEXITSTATUS(status));
    return attempt.failure().value_or(death);
  }

  Failure failure_of_hang() {
    AttemptRecord& attempt = record_->attempt;
    const double seconds = hang_seconds(record_->timeout_seconds);
    const auto is_stopped = [](pid_t process) { return process_status(process).is_stopped; };
    if (is_stopped(child_) || std::ranges::any_of(children_of(child_), is_stopped)) attempt.is_hit_from_outside = true;
    if (is_stopped(child_))
      return {.message = text("the job's process is stopped, and did nothing for {:.1f} s", seconds)};
    return attempt.failure().value_or(Failure{
        .message = text("the job hung: it {} for {:.1f} s; if so long a pause is expected, raise the time-out",
                        attempt.phase == AttemptPhase::starting ? "used no CPU time" : "ran no operation", seconds)});
  }

  void clear_up_after(const Failure& failure) {
    if (!descendants_.end_all(grace_seconds(record_->timeout_seconds))) {
      look_around();
      give_up(failure, "a process of the job does not end, even after SIGKILL");
    }
    look_around();
    if (failure.kind == Failure::Kind::input) give_up(failure, "the input is at fault");
  }

  [[noreturn]] void give_up(Failure failure, const std::string& reason) const {
    failure.message += text("; there is no restart, because {}", reason);
    if (!record_->attempt.has_returned_once) {
      AbandonedCalls::add(failure);
      failure.raise();
    }
    // The program has gone on since the call that this process is in, so an exception would come from the wrong place.
    tell_user(failure.message);
    flush_and_exit(EXIT_FAILURE);
  }

  [[noreturn]] void end_all_by(int number) const {
    static_cast<void>(descendants_.end_all(grace_seconds(record_->timeout_seconds)));
    end_by_signal(number);
  }

  [[noreturn]] static void fail_with_errno(const char* verb) {
    const int error = errno;
    fail("run: cannot {} the job's process: {}", verb, std::generic_category().message(error));
  }

  SharedJobRecord record_;
  SignalRelay signals_;
  Descendants descendants_;
  FolderLocks folders_;
  double timeout_seconds_;
  off_t input_offset_ = lseek(STDIN_FILENO, 0, SEEK_CUR);
  pid_t child_ = 0;
  int64_t cpu_ticks_ = 0;
};

/// Runs while the job's exception is being handled. It returns only if there will be no restart.
void leave_for_restart(JobRecord& record, const std::string& message) {
  if (const auto refusal = record.refusal(record.attempt.incident())) {
    flush_standard_streams();
    tell_user(text("there is no restart, because {}", *refusal));
    return;
  }
  record.attempt.set_failure(Failure{.message = message});
  record.attempt.phase = AttemptPhase::failed;
  flush_and_exit(EXIT_FAILURE);
}

/// Marks the outermost call of `run_with_restarts` in an attempt. A program may make several in turn.
class SupervisedCall {
 public:
  SupervisedCall(JobRecord& record, double timeout_seconds) : attempt_(record.attempt) {
    is_open = true;
    record.timeout_seconds = timeout_seconds;
    attempt_.set_failure(std::nullopt);
    attempt_.phase = AttemptPhase::starting;
  }
  ~SupervisedCall() {
    attempt_.has_returned_once = true;
    attempt_.phase = AttemptPhase::returned;
    is_open = false;
  }
  SupervisedCall(const SupervisedCall&) = delete;
  SupervisedCall& operator=(const SupervisedCall&) = delete;

  static inline std::atomic<bool> is_open = false;

 private:
  AttemptRecord& attempt_;
};

}  // namespace

void run_with_restarts(const SupervisorOptions& options, const std::function<void()>& job) {
  JobRecord* record = own_job_record();
  if (options.max_restarts == 0 || SupervisedCall::is_open) return job();
  AbandonedCalls::repeat_next();
  if (is_copy()) return job();
  if (record == nullptr) Supervisor(options).run();
  const SupervisedCall call(*record, options.timeout_seconds);
  try {
    job();
  } catch (const InputError&) {
    throw;
  } catch (const FinalError&) {
    throw;
  } catch (const std::exception& error) {
    leave_for_restart(*record, error.what());
    throw;
  } catch (...) {
    leave_for_restart(*record, "the job threw something other than a std::exception");
    throw;
  }
}

void note_ranks_begin() {
  if (SupervisedCall::is_open) own_job_record()->attempt.phase = AttemptPhase::running;
}

}  // namespace tessera::detail
