#include "autograd/ops/similarity.h"

#include "autograd/ops/linalg.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

Tensor normalize(const Tensor& x, const NormalizeOptions& options) {
  const DType dtype = floating_array("normalize", x).dtype();
  dim_mask("normalize", options.dim, x.shape());
  const Tensor wide = x.to(compute_type(dtype));
  const Tensor norm = options.p == 2 ? wide.norm(options.dim, true) : vector_norm(wide, options.p, options.dim, true);
  return (wide / clamp(norm, options.eps)).to(wide_under_autocast(dtype));
}

Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, int64_t dim, double eps) {
  constexpr std::string_view op = "cosine_similarity";
  const DType dtype = promote_types(floating_array(op, x1).dtype(), floating_array(op, x2).dtype());
  require_same_device(op, {x1, x2});
  require_non_negative(op, "eps", eps);
  const Shape shape = broadcast_shapes(op, x1.shape(), x2.shape());
  const int axis = wrap_dim(op, dim, shape);
  const auto direction = [&](Tensor x) {
    // Only the vectors' own dimension must be broadcast before their norms are taken.
    while (x.dim() < shape.size()) x = x.unsqueeze(0);
    if (!shape.empty()) x = x.expand(with_size(x.shape(), axis, shape[axis]));
    return normalize(x.to(compute_type(dtype)), {.dim = axis, .eps = eps});
  };
  return (direction(x1) * direction(x2)).sum(axis).to(wide_under_autocast(dtype));
}

Tensor detail::slice_norms(const Tensor& v, std::optional<int64_t> dim) {
  const Tensor wide = v.to(compute_type(floating_array("weight_norm", v).dtype()));
  if (!dim) return wide.norm();
  const int kept = existing_dim("weight_norm", *dim, v);
  std::vector<int64_t> others;
  for (int other = 0; other < v.dim(); ++other) {
    if (other != kept) others.push_back(other);
  }
  return others.empty() ? abs(wide) : wide.norm(others, true);
}

Tensor weight_norm(const Tensor& v, const Tensor& g, std::optional<int64_t> dim) {
  const Tensor norms = slice_norms(v, dim);
  require_same_device("weight_norm", {v, g});
  if (floating_array("weight_norm", g).shape() != norms.shape()) {
    fail("weight_norm: g has shape {}; for v {} it must be {}", g.shape(), v.shape(), norms.shape());
  }
  return (v.to(norms.dtype()) * (g.to(norms.dtype()) / norms)).to(v.dtype());
}

}  // namespace tessera
