#include <algorithm>
#include <limits>
#include <utility>

#include "autograd/engine/higher_order.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

using Kind = op::Reduce::Kind;

/// Checked arguments of a reduction.
struct Axes {
  Axes(std::string_view op, const Tensor& x, const Dims& dims, bool keepdim)
      : input(array_of(x, op).shape()), kept(input) {
    mask = dim_mask(op, dims, input);
    for (int dim = 0; dim < input.size(); ++dim) {
      if (has_dim(mask, dim)) count *= std::exchange(kept[dim], 1);
      if (keepdim || !has_dim(mask, dim)) output.push_back(kept[dim]);
    }
  }

  Shape input;
  Shape kept;  ///< With size 1 in the reduced dimensions.
  Shape output;
  unsigned mask = 0;
  int64_t count = 1;
};

Tensor scaled_sum(std::string_view op, const Tensor& x, const Axes& axes, double scale, DType dtype) {
  Array out = reshape(reduce({.scale = scale}, array_of(x), axes.mask, dtype), axes.output);
  return record(op, {x}, std::move(out), {}, [axes, scale](Backward& pass) {
    if (pass.creates_graph()) {
      const Tensor kept = pass.grad_tensor().reshape(axes.kept);
      return pass.set((scale != 1 ? kept * scale : kept).expand(axes.input));
    }
    Array grad = reshape(pass.grad(), axes.kept);
    if (scale != 1) grad = map(Fn::mul, {grad, scale});
    pass.set(grad.expand(axes.input));
  });
}

/// The elements for which `equals` holds with the extreme share the gradient.
Tensor extreme(std::string_view op, Kind kind, const Tensor& x, const Dims& dims, bool keepdim, Fn equals = Fn::eq) {
  const Axes axes(op, x, dims, keepdim);
  if (axes.count == 0) fail("{}: shape {} has no elements in the reduced dimensions", op, axes.input);
  const Array best = reduce({.kind = kind}, array_of(x), axes.mask, x.dtype());
  enum class Saved : uint8_t { x, best };
  return record(op, {x}, reshape(best, axes.output), {array_of(x), best}, [axes, equals](Backward& pass) {
    const Array hits = map(equals, {pass.saved(Saved::x), pass.saved(Saved::best)}, DType::boolean);
    const Array ties = reduce({}, hits, axes.mask, DType::i64);
    if (pass.creates_graph()) {
      const DType wide = compute_type(pass.grad().dtype());
      return pass.set(pass.grad_tensor().reshape(axes.kept) * wrap(map(Fn::div, {hits, ties}, wide, wide)));
    }
    pass.set(map(Fn::mul_ratio, {reshape(pass.grad(), axes.kept), hits, ties}));
  });
}

/// A square root whose slope at 0 is 0, the subgradient that norms need.
Tensor root_of(std::string_view op, const Tensor& x) {
  const Array out = map(Fn::sqrt, {array_of(x)});
  return record(op, {x}, out, {out}, [](Backward& pass) {
    const Array root = pass.saved();
    if (pass.creates_graph()) {
      const Tensor is_zero = wrap(root) == 0;
      return pass.set(where(is_zero, 0, pass.grad_tensor() / (2 * where(is_zero, 1, pass.result(root)))));
    }
    pass.set(map(Fn::where, {root, map(Fn::sqrt_grad, {pass.grad(), root}), 0}));
  });
}

/// Runs a composed reduction in f32 or wider, and rounds once at the end.
template <class Compose>
Tensor in_compute_type(std::string_view op, const Tensor& x, const Compose& compose) {
  const DType dtype = floating_array(op, x).dtype();
  return compose(x.to(compute_type(dtype))).to(wide_under_autocast(dtype));
}

Tensor variance(std::string_view op, const Tensor& x, const Dims& dims, const VarianceOptions& options) {
  const Axes axes(op, x, dims, options.keepdim);
  const double freedom = std::max(static_cast<double>(axes.count) - options.correction, 0.0);
  return scaled_sum(op, square(x - x.mean(dims, true)), axes, 1 / freedom, x.dtype());
}

Tensor top_indices(const Array& x, int dim, int64_t k, bool largest) {
  const Array rows = rows_along(x, dim);
  const Array indices = Array::empty({rows.size(0), k}, DType::i64, x.device());
  if (indices.numel() > 0) {
    launch(op::TopK{.largest = largest,
                    .x = rows,
                    .values = Array::empty(indices.shape(), x.dtype(), x.device()),
                    .indices = indices});
  }
  return wrap(from_rows(indices, with_size(x.shape(), dim, k), dim));
}

/// Keeps the dimension, and gives a scalar one.
Tensor best_index(std::string_view op, const Tensor& x, int64_t dim, bool largest) {
  const int axis = wrap_dim(op, dim, array_of(x, op).shape());
  const Array values = array_of(at_least_1d(x.detach()));
  if (values.size(axis) == 0) fail("{}: dimension {} of shape {} is empty", op, dim, x.shape());
  // NaN wins either way, and TopK ranks it highest.
  if (!largest && is_floating_point(x.dtype())) return top_indices(map(Fn::neg, {values}), axis, 1, true);
  return top_indices(values, axis, 1, largest);
}

Tensor arg_best(std::string_view op, const Tensor& x, std::optional<int64_t> dim, bool keepdim, bool largest) {
  const Axes axes(op, x, dim ? Dims(*dim) : Dims(), keepdim);
  return best_index(op, dim ? x : x.detach().flatten(), dim.value_or(0), largest).reshape(axes.output);
}

ValuesAndIndices best(std::string_view op, const Tensor& x, int64_t dim, bool keepdim, bool largest) {
  const Axes axes(op, x, dim, keepdim);
  const Tensor indices = best_index(op, x, dim, largest);
  return {at_least_1d(x).gather(dim, indices).reshape(axes.output), indices.reshape(axes.output)};
}

/// Doubles the span that each element has summed, in log2(length) passes. The error grows as in a pairwise sum.
Array running_sums(const Array& x, int dim, bool backwards, DType dtype) {
  const int64_t length = x.size(dim);
  Array sums = map(Fn::copy, {x}, compute_type(dtype));
  for (int64_t span = 1; span < length; span *= 2) {
    const Array next = Array::empty_like(sums);
    const int64_t rest = length - span;
    const int64_t finished = backwards ? rest : 0;
    copy_into(next.narrow(dim, finished, span), sums.narrow(dim, finished, span));
    map_into(next.narrow(dim, backwards ? 0 : span, rest), Fn::add,
             {sums.narrow(dim, 0, rest), sums.narrow(dim, span, rest)});
    sums = next;
  }
  return cast(sums, dtype);
}

}  // namespace

Tensor Tensor::sum(const Dims& dims, bool keepdim) const {
  const Axes axes("sum", *this, dims, keepdim);
  return scaled_sum("sum", *this, axes, 1, is_floating_point(dtype()) ? wide_under_autocast(dtype()) : DType::i64);
}

Tensor Tensor::mean(const Dims& dims, bool keepdim) const {
  const Axes axes("mean", *this, dims, keepdim);
  return scaled_sum("mean", *this, axes, 1 / static_cast<double>(axes.count),
                    wide_under_autocast(floating_array("mean", *this).dtype()));
}

Tensor Tensor::var(const Dims& dims, const VarianceOptions& options) const {
  return in_compute_type("var", *this, [&](const Tensor& x) { return variance("var", x, dims, options); });
}

Tensor Tensor::std(const Dims& dims, const VarianceOptions& options) const {
  return in_compute_type("std", *this,
                         [&](const Tensor& x) { return root_of("std", variance("std", x, dims, options)); });
}

Tensor Tensor::norm(const Dims& dims, bool keepdim) const {
  const Axes axes("norm", *this, dims, keepdim);
  return in_compute_type("norm", *this, [&](const Tensor& x) {
    return root_of("norm", scaled_sum("norm", x.square(), axes, 1, x.dtype()));
  });
}

Tensor Tensor::logsumexp(const Dims& dims, bool keepdim) const {
  const Axes axes("logsumexp", *this, dims, keepdim);
  if (!is_floating_point(dtype())) return to(DType::f32).logsumexp(dims, keepdim);
  return in_compute_type("logsumexp", *this, [&](const Tensor& x) {
    if (axes.count == 0) return x.sum(dims, keepdim).log();
    // A finite shift keeps infinite inputs from becoming NaN, and finite ones from overflowing beside them.
    const double largest =
        x.dtype() == DType::f64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
    const Tensor shift = tessera::clamp(x.detach().amax(dims, true), -largest, largest);
    return ((x - shift).exp().sum(dims, true).log() + shift).reshape(axes.output);
  });
}

Tensor Tensor::amax(const Dims& dims, bool keepdim) const { return extreme("amax", Kind::max, *this, dims, keepdim); }
Tensor Tensor::amin(const Dims& dims, bool keepdim) const { return extreme("amin", Kind::min, *this, dims, keepdim); }
Tensor Tensor::max() const { return extreme("max", Kind::max, *this, {}, false, Fn::eq_or_both_nan); }
Tensor Tensor::min() const { return extreme("min", Kind::min, *this, {}, false, Fn::eq_or_both_nan); }

Tensor Tensor::any(const Dims& dims, bool keepdim) const {
  const Axes axes("any", *this, dims, keepdim);
  return scaled_sum("any", to(DType::boolean), axes, 1, DType::i64) != 0;
}

Tensor Tensor::all(const Dims& dims, bool keepdim) const {
  const Axes axes("all", *this, dims, keepdim);
  return scaled_sum("all", to(DType::boolean), axes, 1, DType::i64) == axes.count;
}

ValuesAndIndices Tensor::max(int64_t dim, bool keepdim) const { return best("max", *this, dim, keepdim, true); }
ValuesAndIndices Tensor::min(int64_t dim, bool keepdim) const { return best("min", *this, dim, keepdim, false); }
Tensor Tensor::argmax(std::optional<int64_t> dim, bool keepdim) const {
  return arg_best("argmax", *this, dim, keepdim, true);
}
Tensor Tensor::argmin(std::optional<int64_t> dim, bool keepdim) const {
  return arg_best("argmin", *this, dim, keepdim, false);
}

ValuesAndIndices Tensor::topk(int64_t k, int64_t dim, bool largest) const {
  const int axis = wrap_dim("topk", dim, array_of(*this, "topk").shape());
  if (this->dim() == 0) {
    if (k != 1) fail("topk: k is {}; a scalar allows only 1", k);
    return best("topk", *this, dim, false, largest);
  }
  if (k < 0 || k > size(axis))
    fail("topk: k is {}; dimension {} of shape {} allows 0 to {}", k, dim, shape(), size(axis));
  const Tensor indices = top_indices(array_of(*this), axis, k, largest);
  return {gather(axis, indices), indices};
}

Tensor Tensor::argsort(int64_t dim, bool descending) const {
  const int axis = wrap_dim("sort", dim, array_of(*this, "sort").shape());
  const Array values = array_of(at_least_1d(detach()));
  return top_indices(values, axis, values.size(axis), descending).reshape(shape());
}

ValuesAndIndices Tensor::sort(int64_t dim, bool descending) const {
  const Tensor indices = argsort(dim, descending);
  return {gather(dim, indices), indices};
}

Tensor Tensor::cumsum(int64_t dim) const {
  const int axis = wrap_dim("cumsum", dim, array_of(*this, "cumsum").shape());
  if (this->dim() == 0) return unsqueeze(0).cumsum(0).squeeze(0);
  const DType result = is_floating_point(dtype()) ? wide_under_autocast(dtype()) : DType::i64;
  return record("cumsum", {*this}, running_sums(array_of(*this), axis, false, result), {},
                [axis, result](Backward& pass) {
                  const auto from_end = [=](const Array& terms) { return running_sums(terms, axis, true, result); };
                  const auto from_start = [=](const Array& terms) { return running_sums(terms, axis, false, result); };
                  if (pass.creates_graph())
                    return pass.set(apply_linear("cumsum", pass.grad_tensor(), from_end, from_start));
                  pass.set(from_end(pass.grad()));
                });
}

}  // namespace tessera
