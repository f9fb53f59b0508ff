#include "distributed/launch/job_record.h"

#include <sys/prctl.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <new>
#include <sstream>
#include <system_error>

#include "core/dispatch/heartbeat.h"
#include "core/errors/fail.h"
#include "distributed/launch/launcher.h"
#include "distributed/launch/processes.h"
#include "distributed/launch/relaunch.h"

namespace tessera::detail {
namespace {

constexpr const char* record_variable = "TESSERA_SUPERVISOR";

/// Returns null and sets errno on failure.
void* attach_segment(int id) {
  void* address = shmat(id, nullptr, 0);
  return reinterpret_cast<intptr_t>(address) == -1 ? nullptr : address;
}

[[noreturn]] void fail_to_share(int error) {
  fail("run: restarts need {} bytes of System V shared memory: {}; allow it, or run without restarts",
       sizeof(JobRecord), std::generic_category().message(error));
}

JobRecord* find_own_record() {
  std::istringstream fields(current_environment(record_variable).value_or(""));
  pid_t supervisor = 0;
  int id = -1;
  if (!(fields >> supervisor >> id)) return nullptr;
  // A program that a rank starts inherits the variable.
  if (supervisor != (is_copy() ? process_status(getppid()).parent : getppid())) return nullptr;
  auto* record = static_cast<JobRecord*>(attach_segment(id));
  if (record == nullptr) fail_to_share(errno);
  heartbeat_flag = &record->attempt.heartbeat;
  // `top` and `pgrep` would call the process "exe".
  prctl(PR_SET_NAME, program_invocation_short_name);
  return record;
}

}  // namespace

void JobNotes::add(const std::string& key, const std::string& value) {
  const size_t index = used_slots_++;
  const size_t offset = used_bytes_.fetch_add(key.size() + value.size());
  if (index >= slots_.size() || offset + key.size() + value.size() > bytes_.size()) {
    fail("run: a job with restarts can remember at most {} folders; split it into several jobs", slots_.size());
  }
  std::ranges::copy(key + value, bytes_.data() + offset);
  Slot& slot = slots_[index];
  slot.offset = offset;
  slot.key_size = key.size();
  slot.value_size = value.size();
  slot.is_complete = true;
  ++version_;
}

std::map<std::string, std::string> JobNotes::all() const {
  std::map<std::string, std::string> notes;
  for (size_t index = 0; index < std::min(used_slots_.load(), slots_.size()); ++index) {
    const Slot& slot = slots_[index];
    if (!slot.is_complete) continue;
    const char* key = bytes_.data() + slot.offset;
    notes[std::string(key, slot.key_size)].assign(key + slot.key_size, slot.value_size);
  }
  return notes;
}

std::optional<Failure> AttemptRecord::failure() const {
  const size_t size = message_size_;
  if (size == 0) return std::nullopt;
  return Failure{kind_, std::string(message_.data(), size)};
}

void AttemptRecord::set_failure(const std::optional<Failure>& failure) {
  message_size_ = 0;
  if (!failure) return;
  kind_ = failure->kind;
  message_size_ = failure->message.copy(message_.data(), message_.size());
}

Incident AttemptRecord::incident() const {
  const int64_t last = step;
  return {.is_from_outside = is_hit_from_outside, .step = last == no_step ? std::nullopt : std::optional(last)};
}

std::optional<std::string> JobRecord::refusal(const Incident& incident) const {
  if (is_asked_to_stop) return "the job was asked to stop";
  return policy.refusal(incident);
}

// Unlike a file in memory, a segment needs no descriptor that a program could close, and no room under `ulimit -f`.
SharedJobRecord::SharedJobRecord() : id_(shmget(IPC_PRIVATE, sizeof(JobRecord), IPC_CREAT | 0600)) {
  if (id_ < 0) fail_to_share(errno);
  void* address = attach_segment(id_);
  const int error = errno;
  // Linux still lets others attach a segment that is marked for removal.
  shmctl(id_, IPC_RMID, nullptr);
  if (address == nullptr) fail_to_share(error);
  record_ = new (address) JobRecord;
}

SharedJobRecord::~SharedJobRecord() { shmdt(record_); }

std::string SharedJobRecord::variable() const { return text("{}={} {}", record_variable, getpid(), id_); }

JobRecord* own_job_record() {
  static JobRecord* const record = find_own_record();
  return record;
}

std::optional<std::string> job_note(const std::string& key) {
  const JobRecord* record = own_job_record();
  if (record == nullptr) return std::nullopt;
  const auto note = record->notes.all().extract(key);
  return note.empty() ? std::nullopt : std::optional(note.mapped());
}

void add_job_note(const std::string& key, const std::string& value) {
  if (JobRecord* record = own_job_record()) record->notes.add(key, value);
}

void record_diagnosis(const Failure& failure) {
  JobRecord* record = own_job_record();
  if (record == nullptr || is_copy() || record->attempt.phase != AttemptRecord::Phase::running) return;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!record->attempt.failure()) record->attempt.set_failure(failure);
}

void record_outside_cause() {
  if (JobRecord* record = own_job_record()) record->attempt.is_hit_from_outside = true;
}

}  // namespace tessera::detail
