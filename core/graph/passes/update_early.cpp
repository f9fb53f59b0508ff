// An optimizer updates all its parameters at once, after backward. On a CPU a launch is cheap and memory is slow, so a
// large parameter is better updated as soon as backward is done with it. Its gradient is then still in the cache, and a
// gradient that is a temporary can give its memory to the next one.

#include <algorithm>
#include <map>
#include <utility>

#include "core/graph/passes/rewrite.h"
#include "core/ops/host.h"
#include "core/ops/ops.h"

namespace tessera::detail::graphs {
namespace {

/// In elements. Smaller parameters stay together, as each would not keep the threads busy.
constexpr int64_t least_separate_update = 1 << 16;

/// Null for any other operation.
op::UpdateOperands* update_operands(Op& op) {
  if (auto* sgd = op.as<op::SgdUpdate>()) return &sgd->operands;
  auto* adam = op.as<op::AdamUpdate>();
  return adam == nullptr ? nullptr : &adam->operands;
}

/// Follows the steps of a trace, and knows how far back the next one could move.
class EarliestPlaces {
 public:
  explicit EarliestPlaces(const Trace& trace)
      : trace_(trace), after_use_(trace.buffers.size()), after_write_(trace.buffers.size()) {}

  void pass(const Step& step) {
    // A forward pass may throw on bad input, which must leave the weights alone.
    if (step.origin.in_backward && backward_end_ != next_) floor_ = next_;
    ++next_;
    if (step.origin.in_backward) backward_end_ = next_;
    // These may use memory that is not among their operands.
    if (step.is_on_host || step.launch.op.is<op::Custom>()) floor_ = next_;
    for_each_array(step.launch, [&](const Array& array, Access access) {
      after_use_[trace_.index_of(array)] = next_;
      if (is_output(access)) after_write_[trace_.index_of(array)] = next_;
    });
  }

  /// The first step that `work` could run before, if that is in the last backward pass or directly follows it.
  std::optional<size_t> in_backward(const Launch& work) const {
    size_t place = floor_;
    for_each_array(work, [&](const Array& array, Access access) {
      place = std::max(place, (is_output(access) ? after_use_ : after_write_)[trace_.index_of(array)]);
    });
    return backward_end_ > 0 && place <= backward_end_ ? std::optional(place) : std::nullopt;
  }

 private:
  const Trace& trace_;
  std::vector<size_t> after_use_;  ///< By buffer.
  std::vector<size_t> after_write_;
  size_t next_ = 0;
  size_t floor_ = 0;
  size_t backward_end_ = 0;
};

using Insertions = std::multimap<size_t, Step>;  ///< By the step that they go before.

/// Adds an update for each parameter that can go earlier, and returns the other parameters.
std::vector<op::ParameterUpdate> split_update(Step update, const EarliestPlaces& places, Insertions& insertions) {
  std::vector<op::ParameterUpdate>& alone = update_operands(update.launch.op)->parameters;
  std::vector<op::ParameterUpdate> others;
  for (const op::ParameterUpdate& parameter : std::exchange(alone, {})) {
    alone = {parameter};
    const std::optional<size_t> place = places.in_backward(update.launch);
    if (place && parameter.weight.numel() >= least_separate_update) {
      insertions.emplace(*place, update);
    } else {
      others.push_back(parameter);
    }
  }
  return others;
}

}  // namespace

void update_early(Trace& trace) {
  EarliestPlaces places(trace);
  Insertions insertions;
  for (Step& step : trace.steps) {
    op::UpdateOperands* update = step.launch.stream.device().is_cpu() ? update_operands(step.launch.op) : nullptr;
    std::vector<op::ParameterUpdate> others;
    if (update != nullptr) others = split_update(step, places, insertions);
    // With all its parameters, so that a later update of one of them stays later.
    places.pass(step);
    if (update != nullptr) update->parameters = std::move(others);
  }

  std::vector<Step> steps;
  for (size_t index = 0; index < trace.steps.size(); ++index) {
    for (auto [entry, end] = insertions.equal_range(index); entry != end; ++entry) {
      steps.push_back(std::move(entry->second));
    }
    const op::UpdateOperands* update = update_operands(trace.steps[index].launch.op);
    if (update == nullptr || !update->parameters.empty()) steps.push_back(std::move(trace.steps[index]));
  }
  trace.steps = std::move(steps);
}

}  // namespace tessera::detail::graphs
