#include "autograd/ops/local_norm.h"

#include "autograd/modes.h"
#include "autograd/ops/join.h"
#include "autograd/ops/normalization.h"
#include "autograd/ops/pointwise.h"

namespace tessera {

using namespace detail;

namespace {

Shape spatial_input_shape(std::string_view op, const Tensor& x) {
  const Shape shape = floating_array(op, x).shape();
  if (shape.size() < 3)
    fail("{}: the input has shape {}; it must be [N, C, ...], with three dimensions or more", op, shape);
  return shape;
}

}  // namespace

Tensor instance_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                     const Tensor& bias, bool use_input_stats, double momentum, double eps) {
  constexpr std::string_view op = "instance_norm";
  const Shape shape = spatial_input_shape(op, x);
  require_same_device(op, {x, running_mean, running_var, weight, bias});
  for (const Tensor& values : {running_mean, running_var, weight, bias}) {
    if (values.defined() && floating_array(op, values).shape() != Shape{shape[1]}) {
      fail("{}: a weight, bias or statistic {} does not fit input {}; it must be [{}]", op, values.shape(), shape,
           shape[1]);
    }
  }
  if (running_mean.defined() != running_var.defined() || (!use_input_stats && !running_mean.defined())) {
    fail("{}: give both running_mean and running_var; only use_input_stats can do with neither", op);
  }
  if (!use_input_stats) return batch_norm(x, running_mean, running_var, weight, bias, false, momentum, eps);
  if (Shape(shape.begin() + 2, shape.end()).numel() == 1) {
    fail("{}: input {} has one value per channel and sample; its statistics need more", op, shape);
  }
  if (x.numel() == 0) return x.clone();

  if (running_mean.defined()) {
    const NoGradGuard no_grad;
    const Tensor instances = x.to(compute_type(x.dtype())).flatten(2);
    running_mean.lerp_(instances.mean(2).mean(0), momentum);
    running_var.lerp_(instances.var(2).mean(0), momentum);
  }
  return group_norm(x, shape[1], weight, bias, eps);
}

Tensor local_response_norm(const Tensor& x, int64_t size, const LocalResponseNormOptions& options) {
  constexpr std::string_view op = "local_response_norm";
  const Shape shape = spatial_input_shape(op, x);
  require_positive(op, "size", size);
  return rounded_once(op, x, [&](const Tensor& wide) {
    const Tensor squares = pad(square(wide).flatten(2), {0, 0, size / 2, (size - 1) / 2});
    Tensor sums = squares.narrow(1, 0, shape[1]);
    for (int64_t shift = 1; shift < size; ++shift) sums = sums + squares.narrow(1, shift, shape[1]);
    return wide / pow(sums.reshape(shape) * (options.alpha / static_cast<double>(size)) + options.k, options.beta);
  });
}

}  // namespace tessera
