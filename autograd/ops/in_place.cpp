#include "autograd/ops/in_place.h"

#include <cmath>

#include "autograd/engine/anomaly.h"
#include "autograd/engine/view_history.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"

namespace tessera {

using namespace detail;

namespace {

/// Checks that `target` can be edited, and says whether the edit must be recorded.
bool begin_edit(std::string_view op, const Tensor& target, const Tensor& source = {}) {
  const Array& array = array_of(target, op);
  if (array.is_broadcast()) {
    fail("{}: this {} tensor is expanded, so its elements share memory; edit a clone()", op, array.shape());
  }
  if (source.defined() && !broadcasts_to(source.shape(), array.shape())) {
    fail("{}: shape {} does not broadcast to the edited tensor's {}", op, source.shape(), array.shape());
  }
  const auto& impl = TensorAccess::pointer(target);
  const TensorImpl& root = impl->base != nullptr ? *impl->base : *impl;
  const bool recorded = is_floating_point(array.dtype()) && (tracks(target) || tracks(source));
  if (recorded && root.requires_grad) {
    fail("{}: this {} tensor is a leaf that requires gradients, or a view of one; edit it under a NoGradGuard", op,
         array.shape());
  }
  if (recorded && (is_module_state(root) || root.value.is_broadcast())) {
    fail("{}: a buffer, frozen parameter or expanded tensor of shape {} cannot take on a history; detach() the source",
         op, root.value.shape());
  }
  note_edit(impl);
  if (source.defined() && !is_module_state(root)) sharding_of(*impl).inherit(sharding_of(impl_of(source)));
  return recorded;
}

/// Gives `target` the values and the history of `result`.
Tensor assign(const Tensor& target, const Tensor& result) {
  const Tensor fitted = result.to(target.device(), target.dtype()).expand(target.shape());
  gradient_edge(fitted);  // A view of the target takes its history now, from before the edit.
  copy_into(array_of(target), array_of(fitted));
  rewrite_history(target, fitted);
  return target;
}

/// target = fn(target, other, extra). `recorded` computes the same out of place.
template <class Recorded>
Tensor update(std::string_view op, const Tensor& target, Fn fn, const TensorOrScalar& other, Scalar extra,
              const Recorded& recorded) {
  const TensorOrScalar self(target);
  const TensorOrScalar third(extra);
  Operands operands = prepare_operands(op, {&self, &other, &third});
  const DType dtype = target.dtype();
  if (info(fn).domain == Domain::real && !is_floating_point(operands.dtype)) operands.dtype = DType::f32;
  if ((is_floating_point(operands.dtype) && !is_floating_point(dtype)) ||
      (dtype == DType::boolean && operands.dtype != dtype)) {
    fail("{}: the result is {}, which a tensor of {} cannot hold; convert it with to() first", op, operands.dtype,
         dtype);
  }
  const Array& out = array_of(target);
  if (operands.a.array.device() != out.device()) require_same_device(op, {target, other.tensor()});
  if (begin_edit(op, target, other.tensor())) return assign(target, recorded());

  Operand& second = operands.b;
  if (second.array.defined() && partly_overlaps(out, second.array)) second.array = clone(second.array);
  const std::vector<Array> sources =
      context().detect_anomalies ? std::vector<Array>{clone(out), second.array} : std::vector<Array>();
  if (info(fn).operands == 2) {
    map_into(out, fn, {out, second}, operands.dtype);
  } else {
    map_into(out, fn, {out, second, extra}, operands.dtype);
  }
  if (!sources.empty()) check_forward(op, out, sources);
  return target;
}

/// A copy of an operand that shares the target's memory, since backward needs its values from before the edit.
TensorOrScalar unshared(const Tensor& target, const TensorOrScalar& other) {
  const bool shared = other.tensor().defined() && array_of(other.tensor()).storage() == array_of(target).storage();
  return shared ? TensorOrScalar(other.tensor().clone()) : other;
}

Tensor add_multiple(std::string_view op, const Tensor& target, const TensorOrScalar& other, Scalar alpha) {
  if (alpha.to<double>() == 1) return update(op, target, Fn::add, other, false, [&] { return target + other; });
  return update(op, target, Fn::add_product, other, alpha, [&] {
    if (other.scalar()) return target + other.scalar()->to<double>() * alpha.to<double>();
    // As in the kernel, the product is not rounded to 16 bits.
    const DType wide = compute_type(promote_types(target.dtype(), other.tensor().dtype()));
    return target + other.tensor().to(wide) * alpha;
  });
}

}  // namespace

Tensor detail::overwrite(std::string_view op, const Tensor& target, const Tensor& source) {
  const Array& values = array_of(source, op);
  if (begin_edit(op, target, source)) return assign(target, source);
  copy_into(array_of(target), values);
  if (context().detect_anomalies) check_forward(op, array_of(target), {values});
  return target;
}

Tensor Tensor::copy_(const Tensor& source) const { return overwrite("copy_", *this, source); }

Tensor Tensor::fill_(Scalar value) const {
  // Elements that share memory all get the same value, so it is enough to fill one of them.
  const Array& array = array_of(*this, "fill_");
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.size(axis) < 2 || array.stride(axis) != 0) continue;
    narrow(axis, 0, 1).fill_(value);
    return *this;
  }
  if (begin_edit("fill_", *this))
    return assign(*this, tessera::where(full({}, true, {.device = device()}), value, *this));
  fill(array_of(*this), value);
  return *this;
}

Tensor Tensor::add_(const TensorOrScalar& other, Scalar alpha) const {
  return add_multiple("add_", *this, other, alpha);
}

Tensor Tensor::sub_(const TensorOrScalar& other, Scalar alpha) const {
  return add_multiple("sub_", *this, other,
                      alpha.dtype() == DType::f64 ? Scalar(-alpha.to<double>()) : Scalar(-alpha.to<int64_t>()));
}

Tensor Tensor::mul_(const TensorOrScalar& other) const {
  return update("mul_", *this, Fn::mul, other, false,
                [&] { return (tracks(other.tensor()) ? clone() : *this) * unshared(*this, other); });
}

Tensor Tensor::div_(const TensorOrScalar& other) const {
  return update("div_", *this, Fn::div, other, false,
                [&] { return (tracks(other.tensor()) ? clone() : *this) / unshared(*this, other); });
}

Tensor Tensor::lerp_(const Tensor& end, double weight) const {
  return update("lerp_", *this, Fn::lerp, end, weight, [&] { return lerp(end, weight); });
}

Tensor Tensor::clamp_(std::optional<Scalar> min, std::optional<Scalar> max) const {
  if (!min && !max) fail("clamp_: neither a minimum nor a maximum was given");
  const bool floating = is_floating_point(array_of(*this, "clamp_").dtype());
  check_clamp_bounds("clamp_", dtype(), min, max);
  return update("clamp_", *this, Fn::clamp, min.value_or(floating ? Scalar(-HUGE_VAL) : Scalar(INT64_MIN)),
                max.value_or(floating ? Scalar(HUGE_VAL) : Scalar(INT64_MAX)),
                [&] { return tessera::clamp(clone(), min, max); });
}

}  // namespace tessera
