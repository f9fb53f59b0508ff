#include "distributed/health/failure.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/errors/fail.h"
#include "distributed/launch/job_record.h"
#include "distributed/process_group.h"

namespace tessera::detail {

Failure Failure::of_current_exception(int rank) {
  try {
    throw;
  } catch (const InputError& error) {
    return {Kind::input, text("{} (on rank {})", error.what(), rank)};
  } catch (const OutOfMemoryError& error) {
    return {Kind::out_of_memory, text("{} (on rank {})", error.what(), rank)};
  } catch (const std::exception& error) {
    return {Kind::communication, text("rank {} failed: {}", rank, error.what())};
  } catch (...) {
    return {Kind::communication, text("rank {} failed: it threw something other than a std::exception", rank)};
  }
}

void Failure::raise() const {
  if (kind == Kind::input) throw InputError(message);
  if (kind == Kind::out_of_memory) throw OutOfMemoryError(message);
  throw dist::CommunicationError(message);
}

void Alarm::ring(const Failure& failure) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = failure;
    has_rung_ = true;
  }
  record_diagnosis(failure);
  if (on_ring_) on_ring_();
}

std::optional<Failure> Alarm::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Alarm::check() const {
  if (!has_rung_) return;
  if (const auto first = failure()) throw dist::CommunicationError(first->message);
}

void Alarm::fail(const std::string& message) {
  ring({.message = message});
  throw dist::CommunicationError(message);
}

double grace_seconds(double timeout_seconds) { return std::max(timeout_seconds, 5.0); }

void end_process(const Failure& failure) {
  const std::string line = text("{}\nEnding the process, because a rank in it does not stop.\n", failure.message);
  static_cast<void>(std::fputs(line.c_str(), stderr));
  std::_Exit(EXIT_FAILURE);
}

}  // namespace tessera::detail
