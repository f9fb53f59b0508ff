#include "autograd/ops/linalg.h"

#include <cmath>

#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// The product of two matrices if `rank` is 2, or of two batches of equally many if it is 3.
Tensor unbroadcast_product(std::string_view op, const Tensor& a, const Tensor& b, int rank) {
  impl_of(b, op);
  product_type(op, {a, b});
  if (a.dim() != rank || b.dim() != rank || batch_of(a) != batch_of(b) || a.size(-1) != b.size(-2)) {
    fail("{}: shapes {} and {} cannot be multiplied; they must be {}", op, a.shape(), b.shape(),
         rank == 2 ? "[N, K] and [K, M]" : "[B, N, K] and [B, K, M]");
  }
  return matmul(a, b);
}

/// The norm of a finite order other than 0. Powers never see a zero, where their slopes are infinite.
Tensor power_norm(const Tensor& x, double ord, const Dims& dims, bool keepdim) {
  const Tensor is_zero = x == 0;
  const Tensor sums = where(is_zero, 0, pow(where(is_zero, 1, abs(x)), ord)).sum(dims, keepdim);
  const Tensor vanishes = ord > 0 ? sums == 0 : logical_and(is_zero.any(dims, keepdim), logical_not(isnan(sums)));
  return where(vanishes, 0, pow(where(vanishes, 1, sums), 1 / ord));
}

/// Solves for one half of the unknowns and then the other, so that nearly all the work is in matrix products.
Tensor substitute(const Tensor& a, const Tensor& b, bool upper) {
  const int64_t size = a.size(-1);
  if (size == 1) return b / a;
  const std::vector<int64_t> halves{size / 2, size - size / 2};
  const size_t first = upper ? 1 : 0;
  const size_t second = 1 - first;
  const std::vector<Tensor> rows = a.split_with_sizes(halves, -2);
  const std::vector<Tensor> coupled = rows[second].split_with_sizes(halves, -1);
  std::vector<Tensor> parts = b.split_with_sizes(halves, -2);
  parts[first] = substitute(rows[first].split_with_sizes(halves, -1)[first], parts[first], upper);
  parts[second] = substitute(coupled[second], parts[second] - matmul(coupled[first], parts[first]), upper);
  return cat(parts, -2);
}

}  // namespace

Tensor Tensor::mm(const Tensor& other) const { return unbroadcast_product("mm", *this, other, 2); }
Tensor Tensor::bmm(const Tensor& other) const { return unbroadcast_product("bmm", *this, other, 3); }

Tensor Tensor::baddbmm(const Tensor& batch1, const Tensor& batch2, double beta, double alpha) const {
  const Tensor product = unbroadcast_product("baddbmm", batch1, batch2, 3);
  const DType result = product_type("baddbmm", {*this, batch1});
  if (!broadcasts_to(shape(), product.shape())) {
    fail("baddbmm: input {} does not broadcast to the product's shape {}", shape(), product.shape());
  }
  const Tensor input = to(compute_type(result));
  // Masking, unlike multiplying by 0, also clears NaN.
  const Tensor kept = beta == 0 ? input.where(full({}, false, {.device = device()}), 0) : input * beta;
  return (kept + product.to(input.dtype()) * alpha).to(result);
}

Tensor Tensor::outer(const Tensor& other) const {
  if (array_of(*this, "outer").rank() != 1 || array_of(other, "outer").rank() != 1) {
    fail("outer: the shapes are {} and {}; both must be vectors", shape(), other.shape());
  }
  require_same_device("outer", {*this, other});
  return unsqueeze(1) * other;
}

Tensor vector_norm(const Tensor& x, double ord, const Dims& dims, bool keepdim) {
  const Shape shape = floating_array("vector_norm", x).shape();
  const unsigned mask = dim_mask("vector_norm", dims, shape);
  if (std::isnan(ord)) fail("vector_norm: the order is NaN; it must be a number or an infinity");
  for (int dim = 0; dim < shape.size() && (ord < 0 || std::isinf(ord)); ++dim) {
    if (has_dim(mask, dim) && shape[dim] == 0) {
      fail("vector_norm: dimension {} of shape {} is empty, so it has no norm of order {}", dim, shape, ord);
    }
  }
  if (ord == 2) return x.norm(dims, keepdim);
  const Tensor wide = x.to(compute_type(x.dtype()));
  Tensor norms;
  if (ord == 0) {
    norms = (wide != 0).sum(dims, keepdim);
  } else if (ord == 1) {
    norms = abs(wide).sum(dims, keepdim);
  } else if (std::isinf(ord)) {
    norms = ord > 0 ? abs(wide).amax(dims, keepdim) : abs(wide).amin(dims, keepdim);
  } else {
    norms = power_norm(wide, ord, dims, keepdim);
  }
  return norms.to(wide_under_autocast(x.dtype()));
}

Tensor solve_triangular(const Tensor& a, const Tensor& b, const SolveTriangularOptions& options) {
  constexpr std::string_view op = "solve_triangular";
  const AutocastGuard full_precision(std::nullopt);
  impl_of(b, op);
  const DType dtype = product_type(op, {a, b});
  if (a.dim() < 2 || b.dim() < 2 || a.size(-1) != a.size(-2) || b.size(options.left ? -2 : -1) != a.size(-1)) {
    fail("{}: shapes {} and {} do not fit; they must be [..., N, N] and {}", op, a.shape(), b.shape(),
         options.left ? "[..., N, K]" : "[..., K, N]");
  }
  broadcast_shapes(op, batch_of(a), batch_of(b));
  const auto prepared = [&](const Tensor& x) {
    return (options.left ? x : x.transpose(-1, -2)).to(compute_type(dtype));
  };
  Tensor matrix = prepared(a);
  if (options.unitriangular) matrix = matrix.masked_fill(eye(a.size(-1), {DType::boolean, a.device()}), 1);
  const Tensor solution =
      a.size(-1) == 0 ? matmul(matrix, prepared(b)) : substitute(matrix, prepared(b), options.upper == options.left);
  return (options.left ? solution : solution.transpose(-1, -2)).to(dtype);
}

}  // namespace tessera
