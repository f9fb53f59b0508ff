#include "autograd/engine/higher_order.h"

#include <utility>

#include "autograd/engine/backward.h"
#include "autograd/engine/gradient_history.h"
#include "autograd/engine/tape.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera::detail {

Tensor with_history(const Array& value, Edge edge) {
  Tensor tensor = wrap(value);
  if (tensor.defined()) TensorAccess::pointer(tensor)->history = std::move(edge);
  return tensor;
}

Tensor not_differentiable(const Array& value, const std::vector<Edge>& sources, std::string what, std::string reason) {
  std::vector<Tensor> inputs;
  inputs.reserve(sources.size());
  for (const Edge& source : sources) inputs.push_back(with_history(value, source));
  return record("gradient", inputs, value, {}, [what = std::move(what), reason = std::move(reason)](Backward&) {
    fail("backward: {} cannot be differentiated twice; {}", what, reason);
  });
}

Tensor flat_in(const Tensor& value, const Tensor& x) {
  enum class Input : uint8_t { value, x };
  return record("gradient", {value, x}, array_of(value), {}, [shape = x.shape()](Backward& pass) {
    pass.pass_on_grad(Input::value);
    if (!pass.needs(Input::x)) return;
    pass.set(Input::x, wrap(full_array(shape, 0, pass.grad().dtype(), pass.grad().device())));
  });
}

Tensor apply_linear(const std::string& name, const Tensor& x, const LinearMap& apply, const LinearMap& adjoint) {
  return record(name, {x}, apply(array_of(x)), {}, [name, forward = apply, backward = adjoint](Backward& pass) {
    pass.set(apply_linear(name, pass.grad_tensor(), backward, forward));
  });
}

Tensor sum_to_shape(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  return apply_linear(
      "sum", x, [shape](const Array& terms) { return sum_to(terms, shape, compute_type(terms.dtype())); },
      [whole = x.shape()](const Array& sums) { return sums.expand(whole); });
}

void accumulate_with_history(TensorImpl& tensor, const Tensor& grad) {
  GradientSink& sink = *leaf_state(tensor).sink;
  const Tensor before = exposed_gradient(sink);
  sink.unscale();
  // The sum is new, so that a handle to the gradient so far keeps the values that its history describes.
  const Tensor sum = (before.defined() ? grad.to(before.device(), before.dtype()) : grad).clone();
  if (before.defined()) sum.add_(before);
  sink.clear();
  sink.add(array_of(sum), {});
  keep_gradient_history(sink, sum);
}

Tensor Backward::input(Position place, const Array& value) const { return with_history(value, node_.inputs[place]); }

void Backward::pass_on_grad(Position input) {
  if (creates_graph()) {
    set(input, grad_tensor());
  } else {
    set(input, grad());
  }
}

Tensor Backward::opaque(const Array& value, std::string reason) const {
  std::vector<Edge> sources = node_.inputs;
  for (const Tensor& grad : *tracked_grads_) sources.push_back(gradient_edge(grad));
  return not_differentiable(value, sources, node_.describe(), std::move(reason));
}

void Backward::set_composed(const std::vector<Array>& values, const TensorFunction& composed) {
  const ScopedValue recording(context().grad_enabled, true);
  std::vector<Tensor> inputs;
  std::vector<Tensor> wanted;
  std::vector<size_t> places;
  for (size_t place = 0; place < values.size(); ++place) {
    inputs.push_back(input(place, values[place]));
    if (!values[place].defined() || !needs(place)) continue;
    // A node of its own tells this input from another that is the same tensor, or that was computed from it.
    inputs.back() = record(node_.name, {inputs.back()}, values[place], {}, [](Backward& pass) { pass.pass_on_grad(); });
    wanted.push_back(inputs.back());
    places.push_back(place);
  }
  if (wanted.empty()) return;

  const std::vector<Tensor> outputs = composed(inputs);
  std::vector<Tensor> roots;
  std::vector<Tensor> seeds;
  for (size_t output = 0; output < grads_.size(); ++output) {
    if (!grads_[output].defined() || !outputs.at(output).requires_grad()) continue;
    roots.push_back(outputs[output]);
    seeds.push_back(grad_tensor(output));
  }
  const std::vector<Tensor> grads =
      run_grad(roots, seeds, wanted, {.retain_graph = true, .create_graph = creates_graph(), .is_inner = true});
  for (size_t index = 0; index < places.size(); ++index) set(places[index], grads[index]);
}

}  // namespace tessera::detail
