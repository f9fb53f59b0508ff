#include "autograd/ops/selection.h"

#include <algorithm>
#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/search.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// Each element's column minus its row.
Tensor diagonal_numbers(std::string_view op, const Tensor& x) {
  if (array_of(x, op).rank() < 2) fail("{}: the input has shape {}; it needs two dimensions or more", op, x.shape());
  const TensorOptions here{.device = x.device()};
  return arange(x.size(-1), here) - arange(x.size(-2), here).unsqueeze(1);
}

void check_weights(const Tensor& weights, int64_t positive_needed) {
  if (weights.device().is_meta() || weights.numel() == 0) return;
  if (!logical_and(weights >= 0, isfinite(weights)).all().item<bool>()) {
    fail("multinomial: a weight is negative, infinite or NaN");
  }
  if (const auto fewest = (weights > 0).sum(-1).min().item<int64_t>(); fewest < positive_needed) {
    fail("multinomial: a row has {} weights above zero, and the draw needs {}", fewest, positive_needed);
  }
}

}  // namespace

Tensor tril(const Tensor& x, int64_t diagonal) { return x.masked_fill(diagonal_numbers("tril", x) > diagonal, false); }
Tensor triu(const Tensor& x, int64_t diagonal) { return x.masked_fill(diagonal_numbers("triu", x) < diagonal, false); }

Tensor Tensor::masked_fill(const Tensor& mask, Scalar value) const {
  const Array& input = array_of(*this, "masked_fill");
  if (array_of(mask, "masked_fill").dtype() != DType::boolean) {
    fail("masked_fill: the mask is {}; it must be bool", mask.dtype());
  }
  require_same_device("masked_fill", {*this, mask});
  broadcast_shapes("masked_fill", input.shape(), mask.shape());
  return tessera::where(mask, full({}, value, options()), *this);
}

Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement, Generator& generator) {
  const Shape shape = floating_array("multinomial", weights).shape();
  require_positive("multinomial", "num_samples", num_samples);
  if (shape.empty() || shape.size() > 2 || shape.back() == 0) {
    fail("multinomial: the weights have shape {}; they must be [C] or [N, C], with C above 0", shape);
  }
  const Tensor wide = weights.detach().to(DType::f64);
  check_weights(wide, replacement ? 1 : num_samples);
  if (!replacement) {
    // The winners of a race between exponential clocks that run at these rates.
    const Tensor times = -log1p(-rand(shape, wide.options(), generator));
    return where(wide > 0, wide / times, -1).topk(num_samples).indices;
  }
  const Tensor sums = (wide / wide.amax(-1, true)).cumsum(-1);
  const Tensor targets = rand(with_size(shape, shape.size() - 1, num_samples), wide.options(), generator);
  return searchsorted(sums / sums.slice(-1, -1), targets, {.right = true});
}

}  // namespace tessera
