#include "autograd/ops/distance.h"

#include <algorithm>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/ops/pointwise.h"
#include "autograd/recompute.h"

namespace tessera {

using namespace detail;

namespace {

/// By |a - b|^2 = |a|^2 + |b|^2 - 2 a b.
Tensor distances_by_product(const Tensor& a, const Tensor& b) {
  const Tensor columns = b.transpose(-2, -1);
  const Tensor squares = square(a).sum(-1, true) + square(columns).sum(-2, true) - 2 * matmul(a, columns);
  const Tensor coincide = squares <= 0;
  return where(coincide, 0, sqrt(where(coincide, 1, squares)));
}

/// The differences are K times as large as the result, so many rows are taken in blocks that backward recomputes.
Tensor distances_by_differences(const Tensor& a, const Tensor& b, double p, int64_t batches) {
  constexpr int64_t block_elements = int64_t{1} << 22;
  const TensorFunction distances = [p](const std::vector<Tensor>& x) {
    const Tensor differences = x[0].unsqueeze(-2) - x[1].unsqueeze(-3);
    // Unlike the norm of order 0, this count has a gradient, of zeros.
    return std::vector{p == 0 ? sign(abs(differences)).sum(-1) : vector_norm(differences, p, -1)};
  };
  const int64_t rows = std::max<int64_t>(block_elements / std::max<int64_t>(batches * b.size(-2) * b.size(-1), 1), 1);
  if (rows >= a.size(-2)) return distances({a, b})[0];
  std::vector<Tensor> blocks;
  for (const Tensor& part : a.split(rows, -2)) blocks.push_back(recompute(distances, {part, b})[0]);
  return cat(blocks, -2);
}

}  // namespace

Tensor pairwise_distance(const Tensor& a, const Tensor& b, const PairwiseDistanceOptions& options) {
  const TensorOrScalar first(a);
  const TensorOrScalar second(b);
  const Promoted x = promote("pairwise_distance", {&first, &second}, Domain::real);
  return vector_norm(x.a - x.b + options.eps, options.p, -1, options.keepdim).to(wide_under_autocast(x.dtype));
}

Tensor cdist(const Tensor& a, const Tensor& b, double p, CdistMode compute_mode) {
  constexpr int64_t few_rows = 25;
  const DType dtype =
      wide_under_autocast(promote_types(floating_array("cdist", a).dtype(), floating_array("cdist", b).dtype()));
  require_same_device("cdist", {a, b});
  if (!(p >= 0)) fail("cdist: p is {}; it must be 0 or more", p);
  if (a.dim() < 2 || b.dim() < 2 || a.size(-1) != b.size(-1)) {
    fail("cdist: shapes {} and {} do not fit; they must be [..., N, K] and [..., M, K]", a.shape(), b.shape());
  }
  const Shape batch = broadcast_shapes("cdist", batch_of(a), batch_of(b));
  const bool by_product =
      compute_mode == CdistMode::use_mm_for_euclid_dist ||
      (compute_mode == CdistMode::use_mm_for_euclid_dist_if_necessary && std::max(a.size(-2), b.size(-2)) > few_rows);

  const AutocastGuard full_precision(std::nullopt);
  const Tensor x = a.to(compute_type(dtype));
  const Tensor y = b.to(compute_type(dtype));
  // Rows without elements are at distance 0 in every norm, which the product gives.
  if ((p == 2 && by_product) || a.size(-1) == 0) return distances_by_product(x, y).to(dtype);
  return distances_by_differences(x, y, p, batch.numel()).to(dtype);
}

}  // namespace tessera
