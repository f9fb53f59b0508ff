#include "distributed/pipeline/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "distributed/pipeline/stages.h"
#include "nn/module_state.h"

namespace tessera::detail {

Pipeline::Pipeline(const ParallelState& state)
    : model_(*state.model),
      segmented_(dynamic_cast<const nn::Segmented*>(state.model)),
      all_ranks_(state.mesh.all()),
      stages_(state.mesh.pipeline().size()),
      kind_(stages_ > 1 ? state.options.pipeline.schedule : dist::PipelineSchedule::one_f_one_b) {
  if (is_cut()) {
    if (segmented_ == nullptr) {
      fail<InputError>("pipeline: a {} cannot be cut into {} stages; derive it from nn::Segmented or nn::Sequential",
                       class_name(model_), stages_);
    }
    bounds_ = chunk_bounds(segmented_->segments(), stages_, state.options.pipeline);
    formats_.always_exchanges = state.options.pipeline.dynamic_shapes;
  } else if (groups_of(state.mesh).gradient_peers.size() > 1 && !model_.buffers().empty()) {
    // Users may train by calling the model themselves.
    training_hook_ =
        model_.register_forward_pre_hook([this](const nn::ModuleBase&, std::vector<Tensor>&) { note_forward(); });
  }
}

Pipeline::~Pipeline() { training_hook_.remove(); }

std::vector<bool> Pipeline::deferring_chunks() const {
  std::vector<bool> deferring(chunks());
  if (!traits_of(kind_).splits_backward) return deferring;
  const std::vector<bool> recomputed = recomputed_segments(*segmented_);
  for (int chunk = 0; chunk < chunks(); ++chunk) deferring[chunk] = can_defer_weights(recomputed, bounds_, chunk);
  return deferring;
}

void Pipeline::assign_chunks(LayoutMap& layouts) const {
  if (!is_cut()) return;
  const std::vector<std::vector<Tensor>> used = tensors_by_segment(*segmented_);
  for (int chunk = 0; chunk < chunks(); ++chunk) {
    for (size_t segment = bounds_[chunk]; segment < bounds_[chunk + 1]; ++segment) {
      for (const Tensor& tensor : used[segment]) {
        TensorLayout& layout = layouts[&impl_of(tensor)];
        if (layout.chunks.empty() || layout.chunks.back() != chunk) layout.chunks.push_back(chunk);
        layout.stages.insert(stage_of(chunk));
        if (layout.stages.size() > 1) layout.along[Axis::pipeline] = Distribution::partial;
      }
    }
  }
}

std::vector<Tensor> Pipeline::run_chunk(int chunk, std::vector<Tensor> tensors,
                                        const std::vector<Tensor>& side_inputs) {
  note_forward();
  const ModuleCallGuard call(model_);
  for (size_t segment = bounds_[chunk]; segment < bounds_[chunk + 1]; ++segment) {
    tensors = segmented_->segments()[segment](tensors, side_inputs);
  }
  return tensors;
}

const Schedule& Pipeline::schedule(int micro_batches, bool has_backward) {
  const Workload work{stages_, chunks(), micro_batches, has_backward};
  if (schedule_ && schedule_->workload() == work) return *schedule_;
  return schedule_.emplace(kind_, work);
}

const TensorOptions& Pipeline::loss_options() {
  if (loss_options_) return *loss_options_;
  const std::vector<Tensor> parameters = model_.parameters();
  const bool is_wide =
      std::any_of(parameters.begin(), parameters.end(), [](const Tensor& each) { return each.dtype() == DType::f64; });
  const Device device = all_ranks_.size() > 1 || parameters.empty() ? all_ranks_.device() : parameters[0].device();
  return loss_options_.emplace(TensorOptions{.dtype = is_wide ? DType::f64 : DType::f32, .device = device});
}

void Pipeline::note_forward() {
  if (!model_.is_training()) return;
  *buffers_changed_ = true;
  graphs::after_each_replay([changed = buffers_changed_] { *changed = true; });
}

bool Pipeline::take_buffers_changed() {
  graphs::track(buffers_changed_, [this](graphs::HostState& host) { host.updates(*buffers_changed_); });
  return std::exchange(*buffers_changed_, false);
}

std::shared_ptr<Pipeline> cut_into_stages(const ParallelState& state, LayoutMap& layouts) {
  auto pipeline = std::make_shared<Pipeline>(state);
  pipeline->assign_chunks(layouts);
  return pipeline;
}

}  // namespace tessera::detail
