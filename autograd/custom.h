#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tensor.h"

namespace tessera {

/// Carries tensors from a user-defined operation's forward function to its backward function.
class FunctionContext {
 public:
  /// Saves tensors for the backward function. Prefer this to capturing them: saved tensors are freed by backward,
  /// checked for in-place changes and restored by recomputation.
  void save_for_backward(std::vector<Tensor> tensors) { saved_ = std::move(tensors); }
  const std::vector<Tensor>& saved_tensors() const { return saved_; }
  bool needs_input_grad(size_t input) const { return needs_grad_.at(input); }

  explicit FunctionContext(std::vector<bool> needs_grad) : needs_grad_(std::move(needs_grad)) {}

 private:
  std::vector<bool> needs_grad_;
  std::vector<Tensor> saved_;
};

/// Runs an operation with a user-defined gradient, like `torch.autograd.Function`. Both functions run with gradients
/// off. `backward` returns one gradient per input, with that input's shape, or an undefined tensor for none. It
/// outlives this call, so it must capture by value, and it must not modify `grad`. A result that aliases an input is
/// copied.
///
/// Under `create_graph`, `backward` runs with gradients on, and saved inputs and outputs have their histories. A second
/// derivative throws if it passes through any other floating-point tensor that `forward` made and saved.
Tensor custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                 const std::function<Tensor(FunctionContext&)>& forward,
                 std::function<std::vector<Tensor>(FunctionContext&, const Tensor& grad)> backward);

/// Runs an operation with several outputs. An output that the loss did not use gets a gradient of zeros.
std::vector<Tensor> custom_op(
    const std::string& name, const std::vector<Tensor>& inputs,
    const std::function<std::vector<Tensor>(FunctionContext&)>& forward,
    std::function<std::vector<Tensor>(FunctionContext&, const std::vector<Tensor>& grads)> backward);

/// The device pointers and the stream that `custom_launch` passes to a kernel.
struct KernelArguments {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  Device device;
  void* stream = nullptr;  ///< The `cudaStream_t` to launch on; the device is already current.
};

/// Runs a user's kernel on contiguous tensors of one device. On `meta` it does nothing. The launch is not
/// differentiable unless you wrap it in `custom_op`. Graph mode may run `kernel` again, so it must capture by value.
void custom_launch(const std::string& name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                   std::function<void(const KernelArguments&)> kernel);

}  // namespace tessera
