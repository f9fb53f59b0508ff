#include "autograd/grad.h"

#include "autograd/engine/backward.h"
#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"

namespace tessera {

using namespace detail;

namespace {

/// Backward functions pass on views, and may give several inputs one array, but the caller may edit what it gets.
Tensor in_memory_of_its_own(const Tensor& gradient) {
  const Array& value = array_of(gradient);
  if (TensorAccess::pointer(gradient).use_count() == 1 && value.is_contiguous() && is_sole_owner(value)) {
    return gradient;
  }
  Array copy = Array::empty(value.shape(), value.dtype(), value.device());
  copy_into(copy, value);
  return record("grad", {gradient}, std::move(copy), {}, [](Backward& pass) { pass.pass_on_grad(); });
}

}  // namespace

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  if (outputs.empty() || inputs.empty()) {
    fail("grad: there are {} outputs and {} inputs; give at least one of each", outputs.size(), inputs.size());
  }
  std::vector<Tensor> seeds = options.grad_outputs;
  if (!seeds.empty() && seeds.size() != outputs.size()) {
    fail("grad: there are {} grad_outputs for {} outputs; give one for each", seeds.size(), outputs.size());
  }
  seeds.resize(outputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    impl_of(inputs[index], "grad");
    if (inputs[index].requires_grad()) continue;
    fail("grad: input {}, of shape {}, does not require gradients; call requires_grad_() before computing the outputs",
         index, inputs[index].shape());
  }

  std::vector<Tensor> gradients = run_grad(
      outputs, seeds, inputs,
      {.retain_graph = options.retain_graph.value_or(options.create_graph), .create_graph = options.create_graph});
  const GradModeGuard mode(options.create_graph);
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (gradients[index].defined()) {
      gradients[index] = in_memory_of_its_own(gradients[index]);
    } else if (!options.allow_unused) {
      fail("grad: the outputs do not depend on input {}, of shape {}; set allow_unused to get an undefined gradient",
           index, inputs[index].shape());
    }
  }
  return gradients;
}

}  // namespace tessera
