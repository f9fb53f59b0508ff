#pragma once

#include <memory>
#include <optional>

#include "core/dispatch/context.h"
#include "distributed/sharding/gatherer.h"
#include "distributed/sharding/reducer.h"

namespace tessera::detail {

/// Data parallelism and every ZeRO stage: joins the model's hooks and autograd's events to the gatherer and reducer.
class ShardEngine final : public ShardOwner, public std::enable_shared_from_this<ShardEngine> {
 public:
  /// Takes the model's parameters over and installs hooks in `state`. On one rank with nothing to shard or offload it
  /// takes none, and does nothing.
  static std::shared_ptr<ShardEngine> create(ParallelState& state, const LayoutMap& layouts);

  explicit ShardEngine(ParallelState& state) : state_(state) {}
  ~ShardEngine() override;

  const FlatModel& flat() const { return flat_; }

  void begin_forward(int chunk);
  void end_forward();
  void prepare_backward(int chunk, bool is_last);

  void provide_value(size_t index, bool is_for_operation) override;
  void expect_gradient(size_t index) override;
  void provide_gradient_buffer(size_t index) override;
  void gradient_complete(size_t index) override;
  void join_recording() override;
  void finish_gradients() override;
  void absorb_edits() override;
  void publish_weights() override;
  void reload_weights() override;

 private:
  struct PreparedPass {
    int chunk;
    bool is_last;
  };

  void install_hooks(std::vector<HookHandle>& hooks);
  void hook_unit(Unit& unit, std::vector<HookHandle>& hooks);
  /// Sets the running backward pass up, at the first sign of it.
  void join_backward();

  ParallelState& state_;
  FlatModel flat_;
  std::optional<Gatherer> gatherer_;
  std::optional<Reducer> reducer_;
  std::optional<PreparedPass> prepared_;
  bool has_run_backward_ = false;
  /// Alive while the joined pass is, whether it finishes or throws.
  std::weak_ptr<const BackwardPass*> joined_pass_;
};

}  // namespace tessera::detail
