#pragma once

#include <memory>
#include <vector>

#include "distributed/parallel.h"
#include "distributed/parallel/layout.h"

namespace tessera::detail {

class ShardEngine;
class Pipeline;
struct Replica;

struct ParallelState {
  /// Removes the hooks.
  ~ParallelState();

  nn::ModuleBase* model = nullptr;
  dist::Mesh mesh;
  dist::ParallelOptions options;
  std::shared_ptr<ShardEngine> engine;
  std::shared_ptr<Pipeline> pipeline;
  std::vector<HookHandle> hooks;
  int64_t own_forward_hooks = 0;     ///< How many of the model's `parallelize` added.
  bool defers_sync = false;          ///< Inside `no_sync`.
  std::shared_ptr<Replica> replica;  ///< Null on one rank.
  // Comparing the ranks' batches makes the host wait, so only the first pass of each kind does it.
  bool has_checked_training = false;
  bool has_checked_evaluation = false;
  // Likewise for following the tokens through the model, under context parallelism.
  bool has_checked_training_tokens = false;
  bool has_checked_evaluation_tokens = false;
};

struct ParallelAccess {
  static ParallelState& state(const dist::Parallel& parallel) { return *parallel.state_; }
  static dist::Parallel make(std::unique_ptr<ParallelState> state) { return dist::Parallel(std::move(state)); }
};

/// Whether calling the model runs hooks besides those of `parallelize`.
bool has_user_forward_hooks(const ParallelState& state);

// `parallelize` calls these in order, before any data moves. Each refuses an impossible layout before it communicates.

/// Decides each segment's chunk and fills in `chunks`. Also called without a pipeline axis, to run plain passes.
std::shared_ptr<Pipeline> cut_into_stages(const ParallelState& state, LayoutMap& layouts);
/// Installs the plan's hooks and fills in `slice` and the tensor axis. Only called with a tensor axis.
void apply_tensor_plan(ParallelState& state, LayoutMap& layouts);

// What a pipeline tells the engine. Without a pipeline axis the model's own hooks bracket forward, and only
// `prepare_backward` and `finish_gradients` are needed. All data ranks run the same passes, on empty batches if need
// be.

void begin_forward(ShardEngine& engine, int chunk);
void end_forward(ShardEngine& engine);
/// For the next backward pass. `is_last` lets reductions of the chunk's gradients start during it.
void prepare_backward(ShardEngine& engine, int chunk, bool is_last);
/// Completes all reductions: the average over gradient peers, and the sums of partial gradients. Does nothing twice.
void finish_gradients(ShardEngine& engine);
/// Gives every gradient peer the first one's buffers.
void broadcast_buffers(const ParallelState& state);

}  // namespace tessera::detail
