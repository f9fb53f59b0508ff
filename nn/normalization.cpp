#include "nn/normalization.h"

#include "autograd/ops/creation.h"
#include "autograd/ops/normalization.h"
#include "core/errors/require.h"
#include "nn/init.h"

namespace tessera::nn {

using namespace detail;

BatchNorm::BatchNorm(int64_t num_features, const Options& options)
    : weight(options.affine ? parameter("weight", Shape{num_features}) : parameter("weight", Tensor())),
      bias(options.affine ? parameter("bias", Shape{num_features}) : parameter("bias", Tensor())),
      running_mean(buffer("running_mean", options.track_running_stats ? zeros({num_features}) : Tensor())),
      running_var(buffer("running_var", options.track_running_stats ? ones({num_features}) : Tensor())),
      num_batches_tracked(buffer("num_batches_tracked", options.track_running_stats ? full({}, 0) : Tensor())),
      num_features_(require_positive("BatchNorm", "num_features", num_features)),
      options_(options) {
  require_non_negative("BatchNorm", "eps", options.eps);
  require_probability("BatchNorm", "momentum", options.momentum);
  if (options.affine) init::ones_(weight);
}

Tensor BatchNorm::forward(const Tensor& x) {
  const bool uses_batch = is_training() || !running_mean.defined();
  Tensor y = batch_norm(x, running_mean, running_var, weight, bias, uses_batch, options_.momentum, options_.eps);
  if (is_training() && num_batches_tracked.defined()) num_batches_tracked += 1;
  return y;
}

std::string BatchNorm::extra_repr() const {
  return text("{}, eps={}, momentum={}", num_features_, options_.eps, options_.momentum);
}

LayerNorm::LayerNorm(const Shape& normalized_shape, const Options& options)
    : weight(options.elementwise_affine ? parameter("weight", normalized_shape) : parameter("weight", Tensor())),
      bias(options.elementwise_affine && options.bias ? parameter("bias", normalized_shape)
                                                      : parameter("bias", Tensor())),
      normalized_shape_(normalized_shape),
      eps_(require_non_negative("LayerNorm", "eps", options.eps)) {
  if (weight.defined()) init::ones_(weight);
}

Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, normalized_shape_, weight, bias, eps_); }
std::string LayerNorm::extra_repr() const { return text("{}, eps={}", normalized_shape_, eps_); }

GroupNorm::GroupNorm(int64_t num_groups, int64_t num_channels, const Options& options)
    : weight(options.affine ? parameter("weight", Shape{num_channels}) : parameter("weight", Tensor())),
      bias(options.affine ? parameter("bias", Shape{num_channels}) : parameter("bias", Tensor())),
      num_groups_(require_positive("GroupNorm", "num_groups", num_groups)),
      eps_(require_non_negative("GroupNorm", "eps", options.eps)) {
  if (num_channels % num_groups != 0) fail("GroupNorm: {} groups do not divide {} channels", num_groups, num_channels);
  if (options.affine) init::ones_(weight);
}

Tensor GroupNorm::forward(const Tensor& x) { return group_norm(x, num_groups_, weight, bias, eps_); }
std::string GroupNorm::extra_repr() const { return text("{} groups, eps={}", num_groups_, eps_); }

RMSNorm::RMSNorm(const Shape& normalized_shape, const Options& options)
    : weight(options.elementwise_affine ? parameter("weight", normalized_shape) : parameter("weight", Tensor())),
      normalized_shape_(normalized_shape),
      eps_(options.eps) {
  require_non_negative("RMSNorm", "eps", options.eps.value_or(0));
  if (weight.defined()) init::ones_(weight);
}

Tensor RMSNorm::forward(const Tensor& x) { return rms_norm(x, normalized_shape_, weight, eps_); }

}  // namespace tessera::nn
