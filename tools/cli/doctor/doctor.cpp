// `tessera doctor`. The process that the user starts never touches the device. It starts a copy of the program, the
// worker, which runs checks in order and sends a line of JSON for each through a pipe. A worker that fails a check,
// dies or falls silent is replaced by one that starts at the next check, since a GPU's context does not survive a
// fault. A healthy machine therefore pays for few contexts, and a sick one still gets every check.

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>

#include "core/dispatch/fallbacks.h"
#include "core/errors/fail.h"
#include "core/random.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/doctor/doctor_checks.h"
#include "tools/cli/options/words.h"
#include "tools/trainer/json_object.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::JsonObject;
using detail::text;
using Clock = std::chrono::steady_clock;

/// Holds an Assignment's fields.
constexpr const char* assignment_variable = "TESSERA_DOCTOR_WORKER";
constexpr int exec_failed_status = 127;

struct Assignment {
  pid_t parent = 0;
  int pipe = -1;
  size_t first = 0;  ///< The checks are [first, end).
  size_t end = 0;
};

struct Result {
  std::string name;
  std::string status;
  std::string detail;
};

[[noreturn]] void fail_system(const char* action) { fail("doctor: cannot {}: {}", action, std::strerror(errno)); }

// The worker

void send(const Assignment& own, const JsonObject& message) {
  // The other ranks of a collective are copies of the worker, and only the worker reports results.
  if (getppid() != own.parent) return;
  if (dprintf(own.pipe, "%s", message.line().c_str()) < 0) fail_system("report a check");
}

void work(const Assignment& own, Settings& settings) {
  if (getppid() == own.parent) fcntl(own.pipe, F_SETFD, FD_CLOEXEC);
  Device device;
  try {
    device = start_device(settings);
  } catch (const InputError& error) {
    send(own, JsonObject().string("refusal", error.what()));
    return;
  }
  for (size_t index = own.first; index < std::min(own.end, doctor_checks().size()); ++index) {
    JsonObject message;
    bool has_failed = false;
    try {
      manual_seed(index);
      const Finding finding = doctor_checks()[index].run(device);
      synchronize(device);
      message.string("status", finding.is_skipped ? "skip" : "pass").string("detail", finding.detail);
    } catch (const std::exception& error) {
      message.string("status", "fail").string("detail", error.what());
      has_failed = true;
    }
    std::vector<JsonObject> fallbacks;
    for (const detail::Fallback& each : detail::fallbacks()) {
      fallbacks.push_back(JsonObject().string("text", text("{} ({}): {}", each.operation, each.problem, each.reason)));
    }
    send(own, message.objects("fallbacks", fallbacks));
    if (has_failed) return;
  }
}

// The supervisor

/// A running worker, which does not outlive this object or this process.
class Worker {
 public:
  Worker(const Settings& settings, size_t first, size_t end) : patience_(settings.check_timeout) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_system("make a pipe");
    pipe_ = ends[0];
    const pid_t parent = getpid();
    setenv(assignment_variable, text("{} {} {} {}", parent, ends[1], first, end).c_str(), 1);
    const char* device_flag = settings.device.empty() ? nullptr : "--device";

    process_ = fork();
    if (process_ < 0) fail_system("start a process");
    if (process_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      fcntl(ends[1], F_SETFD, 0);
      dup2(STDERR_FILENO, STDOUT_FILENO);  // What a library prints must stay out of the JSON.
      if (getppid() == parent) {
        execl("/proc/self/exe", "tessera", "doctor", device_flag, settings.device.c_str(), nullptr);
      }
      _exit(exec_failed_status);
    }
    close(ends[1]);
  }

  ~Worker() {
    close(pipe_);
    if (process_ == 0) return;
    kill(process_, SIGKILL);
    // A process that is stuck inside a driver cannot be killed, and is left behind.
    reap(Clock::now() + std::chrono::seconds(2));
  }

  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// The next line, or nothing if the worker has ended or is out of time.
  std::optional<std::string> receive() {
    restart_clock();
    while (pending_.find('\n') == std::string::npos) {
      if (Clock::now() > deadline_) return std::nullopt;
      pollfd watched{.fd = pipe_, .events = POLLIN};
      if (poll(&watched, 1, 100) <= 0) continue;
      std::array<char, 4096> bytes{};
      const ssize_t count = read(pipe_, bytes.data(), bytes.size());
      if (count == 0) return std::nullopt;
      if (count > 0) pending_.append(bytes.data(), count);
    }
    std::string line = pending_.substr(0, pending_.find('\n'));
    pending_.erase(0, line.size() + 1);
    return line;
  }

  void restart_clock() { deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(patience_); }

  /// Waits for the end while there is time left, and says what was wrong with it, if anything.
  std::optional<std::string> trouble() {
    const std::optional<int> status = reap(deadline_);
    if (!status) return text("hung, and was stopped after {} s; --timeout allows more", patience_.count());
    if (WIFSIGNALED(*status))
      return text("crashed with signal {} ({})", WTERMSIG(*status), strsignal(WTERMSIG(*status)));
    if (WEXITSTATUS(*status) != 0) return text("exited with status {}", WEXITSTATUS(*status));
    return std::nullopt;
  }

 private:
  std::optional<int> reap(Clock::time_point deadline) {
    int status = 0;
    while (waitpid(process_, &status, WNOHANG) == 0) {
      if (Clock::now() > deadline) return std::nullopt;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    process_ = 0;
    return status;
  }

  std::chrono::duration<double> patience_;
  Clock::time_point deadline_;
  pid_t process_ = 0;
  int pipe_ = -1;
  std::string pending_;
};

class Examination {
 public:
  explicit Examination(const Settings& settings) : settings_(settings) {}

  std::vector<Result> run() {
    while (results_.size() < doctor_checks().size()) run_one_worker();
    const std::string count = fallbacks_.empty() ? "no operation left its fast path" : "these left their fast paths:\n";
    add({"fallbacks", "pass", count + join(fallbacks_, "\n")});
    return results_;
  }

 private:
  /// Adds at least one result.
  void run_one_worker() {
    const std::span<const Check> checks = doctor_checks();
    size_t end = results_.size() + 1;
    while (end < checks.size() && !checks[end].needs_new_process) ++end;
    Worker worker(settings_, results_.size(), end);
    do {
      Result result{checks[results_.size()].name, "fail", ""};
      if (const std::optional<std::string> line = worker.receive()) {
        read_message(*line, result);
      } else {
        result.detail = "the check " + worker.trouble().value_or("ended its process without a result");
      }
      if (result.status != "fail" && results_.size() + 1 == end) {
        worker.restart_clock();
        if (const auto trouble = worker.trouble())
          result = {result.name, "fail", "after the check, its process " + *trouble};
      }
      add(result);
    } while (results_.size() < end && results_.back().status != "fail");
  }

  void read_message(const std::string& line, Result& result) {
    const auto message = nlohmann::json::parse(line);
    if (message.contains("refusal")) {
      result.detail = message["refusal"];
      // Later on, the flags are not at fault: the device has gone.
      if (results_.empty()) throw InputError(result.detail);
      return;
    }
    result.status = message["status"];
    result.detail = message["detail"];
    for (const auto& fallback : message["fallbacks"]) {
      const std::string entry = fallback["text"];
      if (std::find(fallbacks_.begin(), fallbacks_.end(), entry) == fallbacks_.end()) fallbacks_.push_back(entry);
    }
  }

  void add(const Result& result) {
    results_.push_back(result);
    if (settings_.json) return;
    std::string label = text("{}  {}", result.status, result.name);
    for (const std::string& line : split(result.detail, '\n')) {
      std::cout << text("{:<27}{}\n", std::exchange(label, ""), printable_text(line)) << std::flush;
    }
  }

  const Settings& settings_;
  std::vector<Result> results_;
  std::vector<std::string> fallbacks_;
};

}  // namespace

void run_doctor(const Arguments& arguments) {
  Settings settings;
  assign(options_of(in_doctor, settings), arguments.flags);
  if (const char* assignment = std::getenv(assignment_variable)) {
    Assignment own;
    std::istringstream(assignment) >> own.parent >> own.pipe >> own.first >> own.end;
    if (own.end == 0) fail<InputError>("doctor: {} is for the program's own use; unset it", assignment_variable);
    work(own, settings);
    return;
  }
  // Kernels cached on disk would hide a broken compiler, and tuning for toy shapes is not worth keeping.
  setenv("XDG_CACHE_HOME", "/dev/null", 1);
  // A parent that ignores this signal would pass that on, and a worker's status would be lost.
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));

  const std::vector<Result> results = Examination(settings).run();
  std::vector<JsonObject> rows;
  std::map<std::string, std::vector<std::string>> names;
  for (const Result& result : results) {
    rows.push_back(
        JsonObject().string("name", result.name).string("status", result.status).string("detail", result.detail));
    names[result.status].push_back(result.name);
  }
  std::cout << (settings.json ? JsonObject().objects("checks", rows).line()
                              : text("\n{} passed, {} failed, {} skipped\n", names["pass"].size(), names["fail"].size(),
                                     names["skip"].size()));
  if (!names["fail"].empty()) fail("doctor: these checks failed: {}", join(names["fail"], ", "));
}

}  // namespace tessera::cli
