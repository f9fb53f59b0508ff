#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "core/error.h"

namespace tessera::detail {

/// Why a job ended early, in a form that can pass between processes.
struct Failure {
  enum class Kind : uint8_t { communication, input, out_of_memory, lost_rank };

  Kind kind = Kind::communication;
  std::string message;

  /// Describes the exception being handled, which `rank` threw.
  static Failure of_current_exception(int rank);
  /// Throws the exception of its kind.
  [[noreturn]] void raise() const;
};

/// An InputError that rank 0's process throws too, so a program can leave the report to that one.
class EchoedInputError : public InputError {
 public:
  using InputError::InputError;
};

/// Holds the first failure that a process learns of. It is thread-safe.
class Alarm {
 public:
  /// `on_ring` wakes the threads that are blocked in a collective.
  explicit Alarm(std::function<void()> on_ring = {}) : on_ring_(std::move(on_ring)) {}

  void ring(const Failure& failure);
  bool has_rung() const { return has_rung_; }
  std::optional<Failure> failure() const;
  /// Throws CommunicationError once it has rung.
  void check() const;
  /// Fails the job, and throws CommunicationError.
  [[noreturn]] void fail(const std::string& message);

 private:
  std::function<void()> on_ring_;
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  std::atomic<bool> has_rung_ = false;
};

/// How long after a failure a rank may take to notice it.
double grace_seconds(double timeout_seconds);
/// The last resort for a rank that is stuck where no exception can reach it: prints the failure and ends the process.
[[noreturn]] void end_process(const Failure& failure);

}  // namespace tessera::detail
