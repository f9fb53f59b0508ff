#include "tools/trainer/forward.h"

#include <algorithm>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "data/loading/loader_settings.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/parallel/same_run.h"

namespace tessera::detail {

using data::Batch;
using train::Precision;

DType dtype_of(Precision precision) {
  if (precision == Precision::fp64) return DType::f64;
  if (precision == Precision::fp32) return DType::f32;
  return precision == Precision::bf16 ? DType::bf16 : DType::f16;
}

void set_precision(nn::ModuleBase& model, Precision precision, bool half_weights) {
  const DType dtype = dtype_of(precision);
  if (half_weights && !is_16_bit(dtype)) fail("Trainer: half_weights needs the precision bf16 or fp16, not {}", dtype);
  model.to(half_weights ? dtype : compute_type(dtype), {.master_weights = half_weights});
}

Device device_of(const nn::ModuleBase& model) {
  const std::vector<Tensor> parameters = model.parameters();
  if (parameters.empty()) fail("Trainer: the model has no parameters; register its layers with add<>()");
  return parameters.front().device();
}

dist::Parallel on_one_rank(nn::ModuleBase& model) {
  // An empty mesh stands for the default device, and `parallelize` moves the model to its mesh's.
  const ScopedValue here(context().default_device, device_of(model));
  return dist::parallelize(model, {});
}

Batch place_batch(const Batch& batch, Device device, Precision precision) {
  const DType weights = compute_type(dtype_of(precision));
  Batch placed = batch;
  for (Tensor& tensor : placed.tensors) {
    const DType given = tensor.dtype();
    const bool fits = !is_floating_point(given) || given == dtype_of(precision);
    tensor = tensor.to(device, fits ? given : weights);
  }
  return placed;
}

dist::PassOptions pass_options(const nn::ModuleBase& model, const train::Task& task, Precision precision) {
  if (!task.forward && dynamic_cast<const nn::Module*>(&model) == nullptr) {
    fail("Trainer: the model does not map one tensor to one tensor; set Task::forward to call it");
  }
  return {.autocast = dtype_of(precision),
          .loss_terms = task.loss_terms,
          .forward = task.forward,
          .side_inputs = task.side_inputs,
          .balance_loss = task.balance_loss,
          .token_mask = task.token_mask};
}

std::optional<GraphOptions> graph_options(const train::TrainerOptions& options) {
  if (options.mode != train::Mode::graph || options.detect_anomaly) return std::nullopt;
  return options.graph;
}

void check_shard(const data::DataLoader& loader, const dist::Mesh& mesh) {
  const data::Shard shard = loader.options().shard;
  const dist::ProcessGroup& samples = groups_of(mesh).samples;
  if (shard.rank == samples.rank() && shard.world == samples.size()) {
    require_same_loader("Trainer", mesh, loader_settings(loader.dataset(), loader.options()));
    return;
  }
  fail("Trainer: the loader gives shard {} of {}, and this is data rank {} of {}; set its shard to those", shard.rank,
       shard.world, samples.rank(), samples.size());
}

int64_t batches_to_score(const data::DataLoader& loader, std::optional<int64_t> limit) {
  if (!limit && loader.dataset().size() == data::Dataset::endless) {
    fail("evaluate: the dataset is endless; limit the number of batches");
  }
  const int64_t batches = std::min(loader.size(), limit.value_or(loader.size()));
  if (batches < 1) fail("evaluate: there are {} batches to score; there must be at least 1", batches);
  return batches;
}

}  // namespace tessera::detail
