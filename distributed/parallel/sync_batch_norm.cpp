#include "distributed/parallel/sync_batch_norm.h"

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/array/geometry.h"
#include "distributed/functional.h"
#include "nn/normalization.h"

namespace tessera::detail {
namespace {

void move_running_statistics(const nn::BatchNorm& layer, const Tensor& count, const Tensor& mean,
                             const Tensor& squares) {
  const NoGradGuard no_grad;
  const Tensor has_samples = count > 0;
  const auto move = [&](const Tensor& running, const Tensor& batch) {
    running.copy_(where(has_samples, lerp(running.to(batch.dtype()), batch, layer.options().momentum), running));
  };
  move(layer.running_mean, mean);
  move(layer.running_var, squares / maximum(count - 1, 1));
  layer.num_batches_tracked += has_samples;
}

Tensor synchronized(const nn::BatchNorm& layer, const dist::ProcessGroup& group, const Tensor& x) {
  const int64_t channels = x.size(1);
  std::vector<int64_t> others{0};
  for (int64_t dim = 2; dim < x.dim(); ++dim) others.push_back(dim);
  const Shape column = with_size(filled_shape(static_cast<int>(x.dim()), 1), 1, channels);
  const Tensor wide = x.to(compute_type(x.dtype()));

  const Tensor own_count = full({1}, x.numel() / channels, {.dtype = DType::f64, .device = x.device()});
  const Tensor totals = dist::all_reduce(cat({wide.sum(others), own_count}), group);
  const Tensor count = totals.detach()[channels];
  const Tensor mean = (totals.narrow(0, 0, channels) / maximum(count, 1)).to(wide.dtype());
  const Tensor centered = wide - mean.view(column);
  const Tensor squares = dist::all_reduce(square(centered).sum(others), group);
  if (layer.is_training() && layer.running_mean.defined()) move_running_statistics(layer, count, mean, squares);

  Tensor gain = rsqrt(squares / maximum(count, 1) + layer.options().eps);
  if (layer.weight.defined()) gain = gain * layer.weight;
  Tensor y = centered * gain.view(column);
  if (layer.bias.defined()) y = y + layer.bias.view(column);
  return y.to(x.dtype());
}

}  // namespace

void synchronize_batch_norms(ParallelState& state) {
  for (const auto& [path, module] : state.model->named_modules()) {
    const auto* layer = dynamic_cast<const nn::BatchNorm*>(module);
    if (layer == nullptr) continue;
    const auto around = [layer, group = groups_of(state.mesh).samples](const std::vector<Tensor>& inputs,
                                                                       const TensorFunction& forward) {
      const Tensor& x = inputs[0];
      const Tensor& per_channel = layer->weight.defined() ? layer->weight : layer->running_mean;
      // The layer itself handles running statistics, and names what is wrong with an input.
      const bool fits = x.dim() >= 2 && x.size(1) > 0 && (!per_channel.defined() || per_channel.numel() == x.size(1));
      if (!fits || (!layer->is_training() && layer->running_mean.defined())) return forward(inputs);
      return std::vector{synchronized(*layer, group, x)};
    };
    state.hooks.push_back(module->register_around_hook(around));
  }
}

}  // namespace tessera::detail
