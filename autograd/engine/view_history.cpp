#include "autograd/engine/view_history.h"

#include <utility>

#include "autograd/engine/higher_order.h"
#include "autograd/engine/tape.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/context.h"

namespace tessera::detail {
namespace {

/// Where a view lies in its base, without holding their memory.
class Window {
 public:
  Window(const Array& base, const Array& view)
      : base_shape_(base.shape()),
        base_strides_(base.strides()),
        shape_(view.shape()),
        strides_(view.strides()),
        offset_(view.offset() - base.offset()) {}

  /// Zeros laid out as the base is.
  Array zeros(const Array& like) const {
    return full_array({extent_of(base_shape_, base_strides_)}, 0, like.dtype(), like.device())
        .as_strided(base_shape_, base_strides_, 0);
  }

  /// The view's elements in an array made by `zeros`, each once: a broadcast dimension gets size 1.
  Array in(const Array& whole) const {
    Shape shape = shape_;
    for (int dim = 0; dim < shape.size(); ++dim) {
      if (strides_[dim] == 0 && shape[dim] > 1) shape[dim] = 1;
    }
    return whole.as_strided(shape, strides_, offset_);
  }

  /// A copy of an array of the base's shape, laid out as the base is.
  Array laid_out(const Array& values) const {
    Array whole = zeros(values);
    copy_into(whole, values);
    return whole;
  }

  /// The view of an array of the base's shape.
  Array extract(const Array& values) const { return clone(in(laid_out(values))).expand(shape_); }

  /// The transpose of `extract`.
  Array embed(const Array& values) const {
    Array whole = zeros(values);
    const Array part = in(whole);
    copy_into(part, sum_to(values, part.shape(), part.dtype()));
    return whole;
  }

  /// An array of the base's shape, with zeros in the view. This is its own transpose.
  Array cleared(const Array& values) const {
    Array whole = laid_out(values);
    fill(in(whole), 0);
    return whole;
  }

 private:
  Shape base_shape_;
  Shape base_strides_;
  Shape shape_;
  Shape strides_;
  int64_t offset_;
};

LinearMap bound(const Window& window, Array (Window::*method)(const Array&) const) {
  return [window, method](const Array& values) { return (window.*method)(values); };
}

enum class EditInput : uint8_t { base, values };

/// Of a copy into a view.
void edit_backward(Backward& pass, const Window& window) {
  if (pass.creates_graph()) {
    const Tensor grad = pass.grad_tensor();
    const LinearMap cleared = bound(window, &Window::cleared);
    pass.set(EditInput::values,
             apply_linear("copy_", grad, bound(window, &Window::extract), bound(window, &Window::embed)));
    pass.set(EditInput::base, apply_linear("copy_", grad, cleared, cleared));
    return;
  }
  Array whole = window.laid_out(pass.grad());
  if (pass.needs(EditInput::values)) pass.set(EditInput::values, clone(window.in(whole)));
  fill(window.in(whole), 0);
  pass.set(EditInput::base, std::move(whole));
}

void replace_history(const std::shared_ptr<TensorImpl>& impl, const Tensor& source) {
  const Edge before = std::exchange(impl->history, gradient_edge(source));
  if (before.node != nullptr && impl->history.node != nullptr) {
    std::swap(before.node->outputs[before.output].retained_by,
              impl->history.node->outputs[impl->history.output].retained_by);
  }
}

}  // namespace

void derive_history_from_base(TensorImpl& view) {
  const ScopedValue recording(context().grad_enabled, true);
  const Window window(view.base->value, view.value);
  const Tensor derived = record_view("view", TensorAccess::handle(view.base), view.value, [window](Backward& pass) {
    if (!pass.creates_graph()) return pass.set(window.embed(pass.grad()));
    pass.set(apply_linear("view", pass.grad_tensor(), bound(window, &Window::embed), bound(window, &Window::extract)));
  });
  view.history = impl_of(derived).history;
  view.edits = view.base->edits;
}

void rewrite_history(const Tensor& target, const Tensor& result) {
  const auto& impl = TensorAccess::pointer(target);
  const auto& root = impl->base != nullptr ? impl->base : impl;
  const ScopedValue computes_nothing(context().detect_anomalies, false);
  if (root == impl) {
    // Through a node of its own, as `result` may be a leaf or have other users.
    replace_history(root, record("copy_", {result}, root->value, {}, [](Backward& pass) { pass.pass_on_grad(); }));
  } else {
    const Window window(root->value, impl->value);
    replace_history(root, record("copy_", {TensorAccess::handle(root), result}, root->value, {},
                                 [window](Backward& pass) { edit_backward(pass, window); }));
  }
  ++root->edits;
}

}  // namespace tessera::detail
