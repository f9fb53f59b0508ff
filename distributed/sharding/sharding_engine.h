#pragma once

#include <memory>
#include <optional>

#include "autograd/parameter/whole_update.h"
#include "core/dispatch/context.h"
#include "distributed/sharding/gatherer.h"
#include "distributed/sharding/reducer.h"

// Data parallelism and every ZeRO stage are settings of one engine. docs/zero3-step.md follows a step through it.
//
// Parameters lie end to end in flat buckets (buckets.h), and each rank of a ZeRO group owns an equal range of each.
//
//     stage   optimizer state   gradients (reducer.h)     weights (gatherer.h)
//     0       whole             replicated bucket         whole
//     1       sharded           replicated bucket         whole, and all-gathered after each update
//     2       sharded           sharded bucket            the same
//     3       sharded           sharded bucket            sharded, and all-gathered unit by unit in each pass
//
// Under expert parallelism, experts have buckets of their own, which are reduced and sharded among their replicas only.
//
// A step takes the engine through these states, of which the first three may repeat:
//
//     forward pass --> backward pass --> unfinished --finish_gradients--> finished --publish_weights--> idle
//
// Invariants:
// - The owned weights are the truth, and the values that the model computes with are a copy. `absorb_edits` carries
//   in-place edits back before anything reads or writes the owned weights.
// - Only a parameter's GradientSink knows the state of its gradient. The owned gradients are valid once finished.
// - Within each group, all ranks start the same collectives in the same order, whichever branches they take.
// - Collectives start in module hooks, in backward, in operations and in the calls that ShardOwner marks as
//   collectives. A getter at most waits for one. Reading a ZeRO-3 weight's values inside a pass is an operation.
// - One backward pass runs at a time, but any number of them may wait for their deferred weight gradients.
// - A call of `grad` gathers weights as a backward pass does, and leaves the reducer and these states alone.
namespace tessera::detail {

class OwnerExchange;

/// Joins the model's hooks and autograd's events to the gatherer and the reducer.
class ShardEngine final : public ShardOwner, public WholeUpdater, public std::enable_shared_from_this<ShardEngine> {
 public:
  /// Takes the model's parameters over and installs hooks in `state`. On one rank with nothing to shard or offload it
  /// takes none, and does nothing.
  static std::shared_ptr<ShardEngine> create(ParallelState& state, const LayoutMap& layouts);

  explicit ShardEngine(ParallelState& state) : state_(state) {}
  ~ShardEngine() override;

  void begin_forward(int chunk);
  void end_forward();
  void prepare_backward(int chunk, bool is_last);

  void wait_for_value(size_t index) override;
  void require_readable(size_t index) const override;
  /// Sets the running backward pass up, at the first sign of it.
  void join_backward() override;
  void join_recording() override;
  void finish_gradients() override;
  void absorb_edits() override;
  void publish_weights() override;
  void reload_weights() override;
  void run(const WholeUpdate& update) override;

 private:
  struct PreparedPass {
    int chunk;
    bool is_last;
  };

  void install_hooks(std::vector<HookHandle>& hooks);
  void hook_unit(Unit& unit, std::vector<HookHandle>& hooks);
  /// Returns a token that marks the thread's backward pass as running for as long as it lives.
  std::shared_ptr<const BackwardPass*> enter_backward();
  void join_grad();
  void begin_reduction(PreparedPass pass, bool finishes);

  ParallelState& state_;
  FlatModel flat_;
  std::optional<Gatherer> gatherer_;
  std::unique_ptr<Reducer> reducer_;
  std::shared_ptr<OwnerExchange> owners_;  ///< Made when an optimizer first needs it.
  std::optional<PreparedPass> prepared_;
  bool has_run_backward_ = false;
  std::weak_ptr<const BackwardPass*> running_pass_;                   ///< It expires also if the pass throws.
  std::shared_ptr<char> deferred_passes_ = std::make_shared<char>();  ///< Each one that waits holds a copy.
};

}  // namespace tessera::detail
