#include "autograd/engine/gradient_history.h"

#include "autograd/engine/higher_order.h"
#include "autograd/engine/tape.h"
#include "core/array/storage.h"

namespace tessera::detail {
namespace {

/// The backward function of the node that a sink keeps.
struct KeptGradient {
  uint64_t version;  ///< Of the gradient's storage, while it held the values that the history describes.

  void operator()(Backward& pass) const { pass.pass_on_grad(); }
};

}  // namespace

void keep_gradient_history(GradientSink& sink, const Tensor& sum) {
  const Array value = sink.expose();
  sink.set_history(gradient_edge(record("grad", {sum}, value, {}, KeptGradient{value.storage()->version()})).node);
}

Tensor exposed_gradient(GradientSink& sink) {
  const Array value = sink.expose();
  const Edge history{sink.history()};
  // An edit in place reaches the history of only the handle that it was made through.
  if (history.node == nullptr || history.node->backward.target<KeptGradient>()->version == value.storage()->version()) {
    return with_history(value, history);
  }
  return not_differentiable(value, {history}, "a .grad() that has been edited or added to since create_graph",
                            "clear it with set_grad({}) or zero_grad(), and edit only a clone()");
}

}  // namespace tessera::detail
