#include "core/graph/step_cache.h"

#include <algorithm>
#include <bit>
#include <exception>

#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "core/graph/arguments.h"
#include "core/ops/host.h"

namespace tessera::detail::graphs {
namespace {

/// Set-up takes a call or two, and one more where a step follows another that is still being recorded.
constexpr int most_recordings_in_a_row = 5;

/// What per-sample draws are recorded relative to.
SamplePosition position_of(const StepCache::Call& call) {
  return call.positions.empty() ? context().random.position.value_or(SamplePosition()) : call.positions.front();
}

struct Signature {
  std::vector<int64_t> values;

  template <class... Values>
  void add(Values... more) {
    (values.push_back(static_cast<int64_t>(more)), ...);
  }
};

void describe_context(Signature& signature) {
  const Context& rank = context();
  signature.add(rank.grad_enabled, rank.autocast.has_value(), rank.autocast.value_or(DType::f32), rank.deterministic,
                rank.autotune, rank.threads, rank.use_onednn, std::bit_cast<intptr_t>(rank.resources.get()));
  for (const Stream& stream : rank.current_streams) {
    if (stream.native_handle() != nullptr) signature.add(std::bit_cast<intptr_t>(stream.native_handle()));
  }
  signature.add(rank.random.position.has_value());
  for (const auto& [path, count] : rank.random.draws_by_module) signature.add(std::hash<std::string>()(path), count);
}

/// All that a step may depend on, but for the values of tensors and the host state that it tracks.
std::vector<int64_t> signature_of(const StepCache::Call& call) {
  Signature signature{call.values};
  for (const Array& argument : call.arguments) {
    signature.add(argument.defined() ? argument.rank() : -1);
    if (!argument.defined()) continue;
    signature.add(argument.dtype(), argument.device().type(), argument.device().index());
    for (const int64_t size : argument.shape()) signature.add(size);
    for (const int64_t stride : strides_of_copy(argument)) signature.add(stride);
  }
  std::vector<SamplePosition> positions = call.positions;
  if (const std::optional<SamplePosition>& guarded = context().random.position) positions.push_back(*guarded);
  for (const SamplePosition& position : positions) {
    signature.add(position.step - positions.front().step, position.first_sample - positions.front().first_sample);
  }
  describe_context(signature);
  return std::move(signature.values);
}

/// What such a kernel captures cannot be compared.
bool has_custom_kernel(const Trace& trace) {
  return std::ranges::any_of(trace.steps,
                             [](const Step& step) { return !step.is_on_host && step.launch.op.is<op::Custom>(); });
}

/// Besides the step that holds the results. It is known to be right only for the epoch in which it was recorded.
bool has_host_work(const Trace& trace) { return std::ranges::count(trace.steps, true, &Step::is_on_host) > 1; }

/// Whether the step has left the host holding memory that an earlier plan does not know.
bool leaves_new_memory(const Trace& trace) {
  return std::ranges::any_of(
      trace.buffers, [](const Buffer& buffer) { return buffer.role == Buffer::Role::outside && !buffer.was_there; });
}

StepCache::Results with_own_arrays(StepCache::Results results) {
  const Pause after_the_step;
  for (Array& result : results.arrays) {
    if (result.defined()) result = clone(result);
  }
  return results;
}

/// Calls a function if it is destroyed by an exception.
class OnFailure {
 public:
  explicit OnFailure(std::function<void()> undo) : undo_(std::move(undo)) {}
  ~OnFailure() {
    if (std::uncaught_exceptions() > exceptions_) undo_();
  }
  OnFailure(const OnFailure&) = delete;
  OnFailure& operator=(const OnFailure&) = delete;

 private:
  std::function<void()> undo_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace

StepCache::Outcome StepCache::operator()(const Call& call, const Function& function) {
  const Fit fit = find(call);
  // During the unwinding, so that collectives in flight give up on their peers as they do outside a graph.
  const OnFailure forget([this] { recordings_.pop_front(); });
  Recording& recording = recordings_.front();
  if (recording.runs_eagerly) return {with_own_arrays(function(call.arguments))};
  const bool is_new_epoch = !recording.epochs.contains(call.epochs);
  if (is_new_epoch) recording.recordings_in_a_row = 0;
  if (fit != Fit::current || !recording.is_confirmed) return {record(call, function, Reason::unconfirmed)};
  if (is_new_epoch) return {record(call, function, Reason::new_epoch)};
  if (options_.check_every > 0 && unchecked_replays_ >= std::min(next_check_, options_.check_every)) {
    next_check_ = 2 * unchecked_replays_;
    Results results = record(call, function, Reason::check);
    unchecked_replays_ = 0;
    return {std::move(results)};
  }
  ++unchecked_replays_;
  Results results = replay(call);
  return {std::move(results), recording.plan.get(), std::ssize(recording.record.trace.steps) - 1};
}

void StepCache::clear() {
  recordings_.clear();
  arenas_.release();
  arenas_ = {};
  unchecked_replays_ = 0;
}

StepCache::Fit StepCache::fit_of(const Recording& recording) {
  bool has_same_memory = true;
  for (const auto& [owner, state] : recording.record.states) {
    has_same_memory = has_same_memory && !owner.expired();
    if (owner.expired()) continue;
    state->settle();
    if (!state->has_same_values()) return Fit::none;
    has_same_memory = has_same_memory && state->has_same_memory();
  }
  return has_same_memory && recording.record.trace.is_current() ? Fit::current : Fit::stale;
}

StepCache::Fit StepCache::find(const Call& call) {
  Recording blank{.signature = signature_of(call), .arguments = {}};
  for (auto recording = recordings_.begin(); recording != recordings_.end(); ++recording) {
    if (recording->signature != blank.signature) continue;
    if (const Fit fit = fit_of(*recording); fit != Fit::none) {
      recordings_.splice(recordings_.begin(), recordings_, recording);
      return fit;
    }
    blank.arguments = recording->arguments;
  }
  if (std::ssize(recordings_) == options_.max_recordings) recordings_.pop_back();
  if (blank.arguments.empty()) blank.arguments = buffers_for(call.arguments);
  recordings_.push_front(std::move(blank));
  return Fit::none;
}

StepCache::Results StepCache::record(const Call& call, const Function& function, Reason reason) {
  const bool is_check = reason == Reason::check;
  Recording& recording = recordings_.front();
  arenas_.release();
  const ArgumentCopies copies(call.arguments, recording.arguments);
  Results results;
  Record latest;
  {
    Recorder recorder(position_of(call), options_.origin, call.may_run_eagerly);
    results = function(recording.arguments);
    recorder.end(results.arrays);
    results = with_own_arrays(std::move(results));
    latest = recorder.take_record();
  }
  copies.finish(latest.trace);
  if (latest.is_abandoned) {
    recording = {.signature = std::move(recording.signature), .arguments = recording.arguments, .runs_eagerly = true};
    return results;
  }

  const Trace& earlier = recording.record.trace;
  // A step that takes a new turn may set things up there, which is then not the cause.
  const std::string difference = first_difference(earlier, latest.trace, reason == Reason::new_epoch);
  const bool blames_obstacle = !latest.trace.obstacle.empty() && (!is_check || difference.empty());
  const std::string& problem = blames_obstacle ? latest.trace.obstacle : difference;
  recording.is_confirmed = problem.empty() && !earlier.steps.empty();
  if (is_check && !recording.is_confirmed) {
    fail(
        "graph: the step no longer does what was replayed, up to {} times since it last ran: {}. Call reset() after "
        "such a change",
        unchecked_replays_, problem);
  }
  const int tries = is_check ? 0 : ++recording.recordings_in_a_row;
  if (tries >= most_recordings_in_a_row + (recording.is_confirmed ? 1 : 0)) {
    recording.runs_eagerly = call.may_run_eagerly;
    if (!recording.runs_eagerly) {
      fail("graph: the step has run {} times and cannot be replayed: {}", tries,
           problem.empty() ? "memory that it uses is replaced between its calls" : problem);
    }
  }
  const bool is_same =
      is_check || (reason == Reason::new_epoch && recording.is_confirmed && !has_custom_kernel(latest.trace));
  if (!is_same || leaves_new_memory(latest.trace)) recording.plan.reset();
  if (recording.plan != nullptr) recording.plan->adopt_host_steps(latest.trace);
  if (!is_same || has_host_work(latest.trace)) recording.epochs.clear();
  if (std::ssize(recording.epochs) > options_.max_recordings) recording.epochs.erase(recording.epochs.begin());
  recording.epochs.insert(call.epochs);
  recording.record = std::move(latest);
  recording.extra = results.extra;
  recording.draws_by_module = context().random.draws_by_module;
  return results;
}

StepCache::Results StepCache::replay(const Call& call) {
  Recording& recording = recordings_.front();
  const Record& record = recording.record;
  if (recording.plan == nullptr)
    recording.plan = std::make_unique<Plan>(record.trace, options_.fuses, options_.captures);
  const ArgumentCopies copies(call.arguments, recording.arguments);
  Results results{recording.plan->run(arenas_, position_of(call)), recording.extra};
  for (const auto& effect : record.effects) effect();
  for (const TrackedState& tracked : record.states) tracked.state->assign();
  context().random.draws_by_module = recording.draws_by_module;
  copies.finish(record.trace);
  recording.recordings_in_a_row = 0;
  return results;
}

}  // namespace tessera::detail::graphs
