#pragma once

#include <optional>
#include <vector>

#include "distributed/parallel/parallel_state.h"
#include "distributed/pipeline/mailbox.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/pipeline/stage_buffers.h"
#include "nn/segmented.h"

namespace tessera::detail {

/// A model's chunks, and what their passes remember from step to step. Without a pipeline axis there is one chunk.
class Pipeline {
 public:
  /// Throws InputError if the model cannot be cut as asked.
  explicit Pipeline(const ParallelState& state);
  ~Pipeline();
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  bool is_cut() const { return stages_ > 1; }
  int chunks() const { return static_cast<int>(bounds_.size()) - 1; }
  size_t first_segment(int chunk) const { return bounds_[chunk]; }
  /// The stage that runs the last chunk, and so the loss function.
  int loss_stage() const { return stage_of(chunks() - 1); }
  /// For each chunk, whether its backward passes may now be split.
  std::vector<bool> deferring_chunks() const;
  /// Notes in each parameter's and buffer's layout the chunks that use it.
  void assign_chunks(LayoutMap& layouts) const;
  /// Runs a chunk's segments as the model's own `forward` would.
  std::vector<Tensor> run_chunk(int chunk, std::vector<Tensor> tensors, const std::vector<Tensor>& side_inputs);

  const Schedule& schedule(int micro_batches, bool has_backward);
  FormatCache& formats() { return formats_; }
  StageBuffers& buffers() { return buffers_; }

  /// Where batches go and where losses are summed, which stages that never see a loss must know too.
  const TensorOptions& loss_options();
  /// Whether the model has run in training mode since the last call.
  bool take_buffers_changed();

 private:
  int stage_of(int chunk) const { return traits_of(kind_).stage_of_chunk(chunk, stages_); }
  void note_forward();

  nn::ModuleBase& model_;
  const nn::Segmented* segmented_;
  dist::ProcessGroup all_ranks_;
  int stages_;
  dist::PipelineSchedule kind_;
  std::vector<size_t> bounds_{0, 0};

  std::optional<Schedule> schedule_;
  FormatCache formats_;
  StageBuffers buffers_;
  std::optional<TensorOptions> loss_options_;
  std::shared_ptr<bool> buffers_changed_ = std::make_shared<bool>();  ///< Shared with recorded steps.
  HookHandle training_hook_;
};

}  // namespace tessera::detail
