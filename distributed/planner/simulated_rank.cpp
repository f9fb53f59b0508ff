#include "distributed/planner/simulated_rank.h"

#include "autograd/engine/tensor_impl.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/pipeline/stages.h"
#include "optim/adam.h"

namespace tessera::detail {
namespace {

std::shared_ptr<nn::ModuleBase> make_model(const dist::TrainingJob& job, bool recompute) {
  std::shared_ptr<nn::ModuleBase> model = job.make_model();
  if (model == nullptr) fail("planner: make_model returned no model");
  model->to(Device::meta());
  if (recompute) recompute_layers(*model);
  return model;
}

}  // namespace

dist::ParallelOptions parallel_options(const dist::TrainingJob& job, const dist::Layout& layout) {
  dist::ParallelOptions options = job.parallel;
  options.zero_stage = layout.zero_stage;
  options.pipeline.schedule = layout.schedule;
  if (!traits_of(layout.schedule).interleaves()) options.pipeline.chunks = 0;
  if (options.zero_group > gradient_peer_count(layout.mesh)) options.zero_group = 0;
  options.sequence_parallel = options.sequence_parallel && layout.mesh.tensor > 1;
  return options;
}

SimulatedRank::SimulatedRank(const dist::TrainingJob& job, const dist::Layout& layout, int stage)
    : job_(job),
      layout_(layout),
      world_(
          simulated_world(stage * stride_of(layout.mesh, Axis::pipeline), static_cast<int>(rank_count(layout.mesh)))),
      model_(make_model(job, layout.recompute)),
      parallel_(dist::parallelize(*model_, dist::Mesh(world_, layout.mesh), parallel_options(job, layout))),
      optimizer_(job.make_optimizer ? job.make_optimizer(*model_)
                                    : std::make_unique<optim::AdamW>(model_->parameters())) {
  if (optimizer_ == nullptr) fail("planner: make_optimizer returned no optimizer");
}

data::Batch SimulatedRank::make_batch(int64_t samples) const {
  data::Batch batch{.global_size = samples * sample_rank_count(layout_.mesh)};
  for (const Tensor& tensor : job_.sample.tensors) {
    Shape shape = tensor.shape();
    shape[0] = samples;
    const Array& given = impl_of(tensor).value;
    const bool is_channels_last = given.rank() == 4 && !given.is_contiguous() && given.is_channels_last();
    const auto make = is_channels_last ? Array::empty_channels_last : Array::empty;
    batch.tensors.push_back(wrap(make(shape, tensor.dtype(), Device::meta())));
  }
  return batch;
}

void SimulatedRank::step(const data::Batch& share, int64_t samples) {
  data::Batch batch = share.narrow(0, samples);
  batch.global_size = samples * sample_rank_count(layout_.mesh);
  dist::PassOptions pass = job_.pass;
  pass.micro_batch_size = layout_.micro_batch_size;
  pass.scaler = nullptr;
  optimizer_->zero_grad();
  parallel_.forward_backward(batch, job_.loss, pass);
  optimizer_->step();
}

}  // namespace tessera::detail
