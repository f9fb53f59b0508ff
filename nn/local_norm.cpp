#include "nn/local_norm.h"

#include "autograd/ops/creation.h"
#include "core/errors/require.h"
#include "nn/init.h"

namespace tessera::nn {

using namespace detail;

template <int Rank>
InstanceNorm<Rank>::InstanceNorm(int64_t num_features, const Options& options)
    : weight(options.affine ? parameter("weight", Shape{num_features}) : parameter("weight", Tensor())),
      bias(options.affine ? parameter("bias", Shape{num_features}) : parameter("bias", Tensor())),
      running_mean(buffer("running_mean", options.track_running_stats ? zeros({num_features}) : Tensor())),
      running_var(buffer("running_var", options.track_running_stats ? ones({num_features}) : Tensor())),
      num_batches_tracked(buffer("num_batches_tracked", options.track_running_stats ? full({}, 0) : Tensor())),
      num_features_(require_positive("InstanceNorm", "num_features", num_features)),
      options_(options) {
  require_non_negative("InstanceNorm", "eps", options.eps);
  require_probability("InstanceNorm", "momentum", options.momentum);
  if (options.affine) init::ones_(weight);
}

template <int Rank>
Tensor InstanceNorm<Rank>::forward(const Tensor& x) {
  if (x.dim() == Rank + 1) return InstanceNorm::forward(x.unsqueeze(0)).squeeze(0);
  if (x.dim() != Rank + 2) {
    fail("InstanceNorm{}d: the input has shape {}; it must have {} dimensions, or {} without a batch", Rank, x.shape(),
         Rank + 2, Rank + 1);
  }
  const bool uses_input = is_training() || !running_mean.defined();
  return instance_norm(x, running_mean, running_var, weight, bias, uses_input, options_.momentum, options_.eps);
}

template <int Rank>
std::string InstanceNorm<Rank>::extra_repr() const {
  return text("{}, eps={}", num_features_, options_.eps);
}

template class InstanceNorm<1>;
template class InstanceNorm<2>;
template class InstanceNorm<3>;

}  // namespace tessera::nn
