// An operation with its own CUDA kernel, CPU loop and gradient, checked against the same function composed of
// Tessera's. Only mish.cu needs nvcc.
#include <tessera/tessera.h>

#include <iostream>

#include "mish.h"

using namespace tessera;

/// The inputs are f32: x, and for the backward pass the gradient.
Tensor run_mish(const std::vector<Tensor>& inputs) {
  Tensor result = empty(inputs[0].shape(), inputs[0].options());
  custom_launch("mish", inputs, {result}, [count = result.numel()](const KernelArguments& kernel) {
    const auto* x = static_cast<const float*>(kernel.inputs[0]);
    const auto* grad = kernel.inputs.size() > 1 ? static_cast<const float*>(kernel.inputs[1]) : nullptr;
    auto* out = static_cast<float*>(kernel.outputs[0]);
#ifdef WITH_CUDA
    if (kernel.device.is_cuda()) return launch_mish(x, grad, out, count, kernel.stream);
#endif
    for (int64_t i = 0; i < count; ++i) out[i] = mish_at(x, grad, i);
  });
  return result;
}

Tensor mish(const Tensor& input) {
  const Tensor x = input.to(DType::f32).contiguous();
  return custom_op(
      "mish", {x},
      [&](FunctionContext& context) {
        context.save_for_backward({x});
        return run_mish({x});
      },
      [](FunctionContext& context, const Tensor& grad) {
        return std::vector{run_mish({context.saved_tensors()[0], grad.contiguous()})};
      });
}

int main() {
  const Tensor x = randn({7, 1001}, {.device = default_device(), .requires_grad = true});
  const Tensor twin = x.detach().clone().requires_grad_();
  const Tensor own = mish(x);
  const Tensor composed = twin * tanh(log1p(exp(twin)));
  square(own).sum().backward();
  square(composed).sum().backward();

  const auto error = (abs(own - composed) + abs(x.grad() - twin.grad())).max().item<double>();
  std::cout << "the largest error on " << x.device() << " is " << error << '\n';
  return error < 1e-4 ? 0 : 1;
}
