// Products, running products and running extremes. They only multiply and select, so their derivatives of every order
// are right at zeros too.

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

using ScanStep = Tensor (*)(const Tensor&, const Tensor&);

/// Scans dimension 0 of a matrix in linear work: scanning the combined pairs gives every second result.
Tensor scan_rows(const Tensor& x, ScanStep combine) {
  const int64_t half = x.size(0) / 2;
  if (half == 0) return x;
  const std::vector<Tensor> parts = x.split_with_sizes({2 * half, x.size(0) % 2});
  const std::vector<Tensor> pairs = parts[0].unflatten(0, {half, 2}).unbind(1);
  const Tensor odd = scan_rows(combine(pairs[0], pairs[1]), combine);
  const Tensor even = cat({pairs[0].slice(0, 0, 1), combine(odd.slice(0, 0, -1), pairs[0].slice(0, 1))});
  const Tensor paired = stack({even, odd}, 1).flatten(0, 1);
  return x.size(0) % 2 == 0 ? paired : cat({paired, combine(odd.slice(0, -1), parts[1])});
}

Tensor scan_along(const Tensor& x, int dim, ScanStep combine) {
  if (x.dim() == 0 || x.numel() == 0 || x.size(dim) == 1) return x.clone();
  const Tensor moved = x.transpose(0, dim);
  return scan_rows(moved.reshape({x.size(dim), -1}), combine).reshape(moved.shape()).transpose(0, dim).contiguous();
}

/// The dtype of a product of the tensor's elements.
DType product_result_type(const Tensor& x) {
  return is_floating_point(x.dtype()) ? wide_under_autocast(x.dtype()) : DType::i64;
}

Tensor larger_of(const Tensor& a, const Tensor& b) { return maximum(a, b); }
Tensor smaller_of(const Tensor& a, const Tensor& b) { return minimum(a, b); }

ValuesAndIndices running_extreme(std::string_view op, const Tensor& x, int64_t dim, ScanStep better) {
  const int axis = wrap_dim(op, dim, array_of(x, op).shape());
  const Tensor values = at_least_1d(x.detach());
  const Tensor is_record = logical_or(values == scan_along(values, axis, better), isnan(values));
  const Tensor places = along_dim(arange(values.size(axis), {.device = x.device()}), axis, values.dim());
  const Tensor indices = scan_along(places * is_record, axis, larger_of).reshape(x.shape());
  return {x.gather(axis, indices), indices};
}

}  // namespace

Tensor Tensor::prod(const Dims& dims, bool keepdim) const {
  const Shape sizes = array_of(*this, "prod").shape();
  const unsigned mask = dim_mask("prod", dims, sizes);
  if (numel() == 0) return sum(dims, keepdim) + 1;
  std::vector<int64_t> order;
  Shape result;
  for (int axis = 0; axis < sizes.size(); ++axis) {
    order.insert(has_dim(mask, axis) ? order.begin() : order.end(), axis);
    if (keepdim || !has_dim(mask, axis)) result.push_back(has_dim(mask, axis) ? 1 : sizes[axis]);
  }
  Tensor factors = to(compute_type(dtype())).permute(order).reshape({-1, result.numel()});
  if (factors.size(0) == 1) factors = factors.clone();
  while (factors.size(0) > 1) {
    const int64_t half = factors.size(0) / 2;
    const std::vector<Tensor> parts = factors.split_with_sizes({half, half, factors.size(0) % 2});
    factors = parts[2].numel() == 0 ? parts[0] * parts[1] : cat({parts[0] * parts[1], parts[2]});
  }
  return factors.reshape(result).to(product_result_type(*this));
}

Tensor Tensor::cumprod(int64_t dim) const {
  const int axis = wrap_dim("cumprod", dim, array_of(*this, "cumprod").shape());
  return scan_along(to(compute_type(dtype())), axis, [](const Tensor& a, const Tensor& b) { return a * b; })
      .to(product_result_type(*this));
}

ValuesAndIndices Tensor::cummax(int64_t dim) const { return running_extreme("cummax", *this, dim, larger_of); }
ValuesAndIndices Tensor::cummin(int64_t dim) const { return running_extreme("cummin", *this, dim, smaller_of); }

Tensor Tensor::diff(int64_t n, int64_t dim, const Tensor& prepend, const Tensor& append) const {
  const int axis = existing_dim("diff", dim, *this);
  require_non_negative("diff", "n", n);
  require_same_device("diff", {*this, prepend, append});
  std::vector<Tensor> parts{prepend, *this, append};
  std::erase_if(parts, [](const Tensor& part) { return !part.defined(); });
  for (const Tensor& part : parts) {
    if (part.dim() != this->dim() || with_size(part.shape(), axis, size(axis)) != shape()) {
      fail("diff: shape {} cannot be joined to input {}; they may differ only in dimension {}", part.shape(), shape(),
           dim);
    }
  }
  if (n == 0) return clone();
  const Tensor joined = parts.size() == 1 ? *this : cat(parts, axis);
  Tensor result = is_floating_point(joined.dtype()) ? joined.to(compute_type(joined.dtype())) : joined;
  for (int64_t round = std::min(n, joined.size(axis)); round > 0; --round) {
    const Tensor later = result.slice(axis, 1);
    const Tensor earlier = result.slice(axis, 0, -1);
    result = result.dtype() == DType::boolean ? later != earlier : later - earlier;
  }
  return result.to(joined.dtype());
}

}  // namespace tessera
