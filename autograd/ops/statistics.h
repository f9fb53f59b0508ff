#pragma once

#include <optional>
#include <utility>

#include "../tensor.h"

// Reductions beyond Tensor's methods. With no dimensions given, they reduce over all of them.
namespace tessera {

/// Returns the i64 number of elements that are not zero.
Tensor count_nonzero(const Tensor& x, const Dims& dims = {});
/// `nansum` and `nanmean` leave NaNs out.
Tensor nansum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor nanmean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// Each returns its two results in the order of its name.
std::pair<Tensor, Tensor> var_mean(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
std::pair<Tensor, Tensor> std_mean(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
std::pair<Tensor, Tensor> aminmax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// Returns the k-th smallest value, counting from 1, and its index. NaN is the largest value.
ValuesAndIndices kthvalue(const Tensor& x, int64_t k, int64_t dim = -1, bool keepdim = false);

/// What a quantile that lies between two elements is.
enum class QuantileInterpolation : uint8_t { linear, lower, higher, midpoint, nearest };

struct QuantileOptions {
  std::optional<int64_t> dim{};
  bool keepdim = false;
  QuantileInterpolation interpolation = QuantileInterpolation::linear;
};

/// Returns the quantiles `q`, which are from 0 to 1. A vector of them adds a first dimension. Any NaN gives NaN.
Tensor quantile(const Tensor& x, const TensorOrScalar& q, const QuantileOptions& options = {});

}  // namespace tessera
