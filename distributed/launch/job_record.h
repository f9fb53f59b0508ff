#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "distributed/health/failure.h"
#include "distributed/launch/restart_policy.h"

// What a supervisor and the processes of its attempts know of their job (see supervisor.h). The record is in shared
// memory, so it can be read after its writer has been killed, and writing it costs no system call. A text counts only
// once it is complete, and there is no lock that a killed process could be holding.
namespace tessera::detail {

/// Texts by key, which outlast the attempt that wrote them. Any process of the job may add one.
class JobNotes {
 public:
  /// A later note with the same key hides an earlier one. Throws Error if there is no room.
  void add(const std::string& key, const std::string& value);
  std::map<std::string, std::string> all() const;
  /// Grows with each note that is complete.
  uint32_t version() const { return version_; }

 private:
  struct Slot {
    std::atomic<bool> is_complete;
    size_t offset;
    size_t key_size;
    size_t value_size;
  };

  std::atomic<uint32_t> version_ = 0;
  std::atomic<size_t> used_slots_ = 0;
  std::atomic<size_t> used_bytes_ = 0;
  // New shared memory is zero, and takes no room until it is touched.
  std::array<Slot, 1U << 14U> slots_;
  std::array<char, 1U << 22U> bytes_;
};

/// The part of the record that starts afresh in each attempt.
class AttemptRecord {
 public:
  enum class Phase : uint8_t { starting, running, failed, returned };
  static constexpr int64_t no_step = -1;

  std::optional<Failure> failure() const;
  /// Only the attempt's first process may call this. A long message is cut short.
  void set_failure(const std::optional<Failure>& failure);
  Incident incident() const;

  std::atomic<Phase> phase = Phase::starting;
  std::atomic<bool> has_returned_once = false;
  std::atomic<bool> heartbeat = false;
  std::atomic<bool> is_hit_from_outside = false;
  std::atomic<int64_t> step = no_step;

 private:
  std::atomic<size_t> message_size_ = 0;
  Failure::Kind kind_ = Failure::Kind::communication;
  std::array<char, 1U << 13U> message_{};
};

struct JobRecord {
  /// Returns why the incident ends the job, if it does.
  std::optional<std::string> refusal(const Incident& incident) const;

  RestartPolicy policy;  ///< It changes only between attempts.
  std::atomic<bool> is_asked_to_stop = false;
  std::atomic<double> timeout_seconds = 0;
  AttemptRecord attempt;
  JobNotes notes;
};

/// A supervisor's new record. The system frees it when the job's last process ends, in whatever way.
class SharedJobRecord {
 public:
  SharedJobRecord();
  ~SharedJobRecord();
  SharedJobRecord(const SharedJobRecord&) = delete;
  SharedJobRecord& operator=(const SharedJobRecord&) = delete;

  JobRecord* operator->() const { return record_; }
  /// The environment variable by which a child finds the record.
  std::string variable() const;

 private:
  int id_;
  JobRecord* record_ = nullptr;
};

/// Returns the record of the job, in an attempt's process and in the copies that run its other ranks. Elsewhere it is
/// null, and the functions below do nothing.
JobRecord* own_job_record();

std::optional<std::string> job_note(const std::string& key);
void add_job_note(const std::string& key, const std::string& value);
/// Keeps the first failure that the ranks find, in case they cannot end and throw it.
void record_diagnosis(const Failure& failure);
/// Notes that a process of the attempt was killed or stopped from outside.
void record_outside_cause();

}  // namespace tessera::detail
