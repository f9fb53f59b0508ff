#include "autograd/engine/view_history.h"

#include <utility>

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

 private:
  Shape base_shape_;
  Shape base_strides_;
  Shape shape_;
  Shape strides_;
  int64_t offset_;
};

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
    Array whole = window.zeros(pass.grad());
    const Array part = window.in(whole);
    copy_into(part, sum_to(pass.grad(), part.shape(), part.dtype()));
    pass.set(std::move(whole));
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
    replace_history(root, record("copy_", {result}, root->value, {}, [](Backward& pass) { pass.set(pass.grad()); }));
  } else {
    enum class Input : uint8_t { base, values };
    const Window window(root->value, impl->value);
    replace_history(root,
                    record("copy_", {TensorAccess::handle(root), result}, root->value, {}, [window](Backward& pass) {
                      Array whole = window.zeros(pass.grad());
                      copy_into(whole, pass.grad());
                      if (pass.needs(Input::values)) pass.set(Input::values, clone(window.in(whole)));
                      fill(window.in(whole), 0);
                      pass.set(Input::base, std::move(whole));
                    }));
  }
  ++root->edits;
}

}  // namespace tessera::detail
