#include "tools/trainer/shared_failure.h"

#include <numeric>
#include <utility>

#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/collectives/pending_work.h"

namespace tessera::detail {
namespace {

/// Ranks start each step together, so those that hit the same error do so at nearly the same time.
constexpr std::chrono::seconds meeting_patience{5};

/// The first byte of what a rank tells the others. Its message follows.
constexpr char bad_input = 'i';
constexpr char other_failure = 'f';

std::string notice_of(const std::exception_ptr& failure) {
  if (!failure) return {};
  try {
    std::rethrow_exception(failure);
  } catch (const InputError& error) {
    return bad_input + std::string(error.what());
  } catch (const std::exception& error) {
    return other_failure + std::string(error.what());
  } catch (...) {
    return other_failure + std::string("it threw something other than a std::exception");
  }
}

}  // namespace

void SharedFailure::begin() {
  held_ = nullptr;
  is_shared_ = false;
  // A GPU cannot cancel a collective that the others never join.
  if (meeting_ || ranks_.size() == 1 || !ranks_.device().is_cpu()) return;
  std::vector<int> all(ranks_.size());
  std::iota(all.begin(), all.end(), 0);
  meeting_ = ranks_.subgroup(all);
}

bool SharedFailure::attempt(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (...) {
    if (!held_) held_ = std::current_exception();
    return false;
  }
}

void SharedFailure::check() {
  const std::vector<std::string> notices = ranks_.all_gather_bytes(notice_of(held_));
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const std::string& notice = notices[rank];
    if (notice.empty()) continue;
    is_shared_ = true;
    throw_if_held();
    const std::string message = text("rank {} stopped the run: {}", ranks_.global_rank(rank), notice.substr(1));
    if (notice.front() == bad_input) throw InputError(message);
    throw Error(message);
  }
}

void SharedFailure::throw_if_held() {
  if (held_) std::rethrow_exception(std::exchange(held_, nullptr));
}

bool SharedFailure::is_on_all_ranks() {
  if (std::exchange(is_shared_, false) || ranks_.size() == 1) return true;
  if (!meeting_) return false;
  const Array token = full_array({1}, 0, DType::i64, Device::cpu());
  const CollectiveCall call{.name = "the wait for other ranks that failed", .dtype = DType::i64, .count = 1};
  try {
    return PendingWork(GroupAccess::communicator(*meeting_), call, token, token)
        .wait_until(Clock::now() + meeting_patience);
  } catch (const dist::CommunicationError&) {
    return false;
  }
}

}  // namespace tessera::detail
