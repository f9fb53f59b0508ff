#include "autograd/ops/statistics.h"

#include "autograd/ops/creation.h"
#include "autograd/ops/math_functions.h"
#include "autograd/ops/rearrange.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// Checks the dimensions under the caller's name, before another reduction does so under its own.
Tensor reducible(std::string_view op, const Tensor& x, const Dims& dims) {
  dim_mask(op, dims, array_of(x, op).shape());
  return x;
}

Tensor nans_as_zeros(const Tensor& x) { return is_floating_point(x.dtype()) ? where(isnan(x), 0, x) : x; }

/// The quantiles as an f64 tensor. One from a tensor that is out of range is reported as a bad index.
Tensor quantile_shares(const Tensor& x, const TensorOrScalar& q) {
  if (q.scalar()) {
    require_probability("quantile", "q", q.scalar()->to<double>());
    return full({}, *q.scalar(), {.dtype = DType::f64, .device = x.device()});
  }
  if (floating_array("quantile", q.tensor()).rank() > 1) {
    fail("quantile: q has shape {}; it must be a scalar or a vector", q.tensor().shape());
  }
  return q.tensor().to(x.device(), DType::f64);
}

/// The values at fractional `places` along the last dimension of `sorted`.
Tensor values_between(const Tensor& sorted, const Tensor& places, QuantileInterpolation interpolation) {
  const auto at = [&](const Tensor& whole) { return sorted.gather(-1, whole.to(DType::i64)); };
  if (interpolation == QuantileInterpolation::lower) return at(floor(places));
  if (interpolation == QuantileInterpolation::higher) return at(ceil(places));
  if (interpolation == QuantileInterpolation::nearest) return at(round(places));
  const Tensor below = at(floor(places));
  const Tensor above = at(ceil(places));
  if (interpolation == QuantileInterpolation::midpoint) return lerp(below, above, 0.5);
  return lerp(below, above, frac(places).to(sorted.dtype()));
}

}  // namespace

Tensor count_nonzero(const Tensor& x, const Dims& dims) { return (reducible("count_nonzero", x, dims) != 0).sum(dims); }

Tensor nansum(const Tensor& x, const Dims& dims, bool keepdim) {
  return nans_as_zeros(reducible("nansum", x, dims)).sum(dims, keepdim);
}

Tensor nanmean(const Tensor& x, const Dims& dims, bool keepdim) {
  const DType dtype = floating_array("nanmean", x).dtype();
  const Tensor wide = reducible("nanmean", x, dims).to(compute_type(dtype));
  return (nansum(wide, dims, keepdim) / logical_not(isnan(x)).sum(dims, keepdim)).to(wide_under_autocast(dtype));
}

std::pair<Tensor, Tensor> var_mean(const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  floating_array("var_mean", x);
  return {reducible("var_mean", x, dims).var(dims, options), x.mean(dims, options.keepdim)};
}

std::pair<Tensor, Tensor> std_mean(const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  floating_array("std_mean", x);
  return {reducible("std_mean", x, dims).std(dims, options), x.mean(dims, options.keepdim)};
}

std::pair<Tensor, Tensor> aminmax(const Tensor& x, const Dims& dims, bool keepdim) {
  return {reducible("aminmax", x, dims).amin(dims, keepdim), x.amax(dims, keepdim)};
}

ValuesAndIndices kthvalue(const Tensor& x, int64_t k, int64_t dim, bool keepdim) {
  const int axis = wrap_dim("kthvalue", dim, array_of(x, "kthvalue").shape());
  const Tensor input = at_least_1d(x);
  if (k < 1 || k > input.size(axis)) {
    fail("kthvalue: k is {}; dimension {} of shape {} allows 1 to {}", k, dim, x.shape(), input.size(axis));
  }
  const Tensor indices = input.detach().topk(k, axis, false).indices.narrow(axis, k - 1, 1).clone();
  const Tensor values = input.gather(axis, indices);
  if (keepdim && x.dim() > 0) return {values, indices};
  return {values.squeeze(axis), indices.squeeze(axis)};
}

Tensor quantile(const Tensor& x, const TensorOrScalar& q, const QuantileOptions& options) {
  const Array& input = floating_array("quantile", x);
  if (input.numel() == 0) fail("quantile: the input has shape {}; it must have elements", input.shape());
  const Tensor shares = quantile_shares(x, q);
  const int axis = wrap_dim("quantile", options.dim.value_or(0), input.shape());
  const Tensor rows = options.dim ? movedim(at_least_1d(x), axis, -1) : x.flatten();
  const Tensor sorted = rows.to(compute_type(x.dtype())).sort().values;

  // NaNs sort last, so a row that has one takes every quantile from there.
  const int64_t last = sorted.size(-1) - 1;
  const Tensor places = where(isnan(sorted.narrow(-1, last, 1)), last, at_least_1d(shares) * last);
  const Tensor values = movedim(values_between(sorted, places, options.interpolation), -1, 0);

  Shape shape = shares.shape();
  for (int dim = 0; dim < input.rank(); ++dim) {
    const bool is_reduced = !options.dim || dim == axis;
    if (!is_reduced || options.keepdim) shape.push_back(is_reduced ? 1 : input.size(dim));
  }
  return values.reshape(shape).to(x.dtype());
}

}  // namespace tessera
