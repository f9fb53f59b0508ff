#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tensor.h"

namespace tessera {

/// Carries tensors from a user-defined operation's forward function to its backward function.
class FunctionContext {
 public:
  /// Use this rather than capturing tensors: saved ones are freed by backward, checked for edits and recomputed.
  void save_for_backward(std::vector<Tensor> tensors) { saved_ = std::move(tensors); }
  const std::vector<Tensor>& saved_tensors() const { return saved_; }
  bool needs_input_grad(size_t input) const { return needs_grad_.at(input); }

  explicit FunctionContext(std::vector<bool> needs_grad) : needs_grad_(std::move(needs_grad)) {}

 private:
  std::vector<bool> needs_grad_;
  std::vector<Tensor> saved_;
};

/// Runs an operation with its own gradient. Both functions run without recording history. `backward` returns one
/// gradient per input, of that input's shape, or an undefined tensor for none; it outlives this call, so it must
/// capture by value, and it must not edit `grad`. A result that shares an input's memory is copied.
Tensor custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                 const std::function<Tensor(FunctionContext&)>& forward,
                 std::function<std::vector<Tensor>(FunctionContext&, const Tensor& grad)> backward);

/// The same with several outputs. An output that the loss did not use gets a gradient of zeros.
std::vector<Tensor> custom_op(
    const std::string& name, const std::vector<Tensor>& inputs,
    const std::function<std::vector<Tensor>(FunctionContext&)>& forward,
    std::function<std::vector<Tensor>(FunctionContext&, const std::vector<Tensor>& grads)> backward);

struct KernelArguments {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  Device device;
  void* stream = nullptr;  ///< The `cudaStream_t` to launch on; the device is already current.
};

/// Runs a user's kernel on contiguous tensors of one device, or nothing on `meta`. It records no history: wrap it in
/// `custom_op` for that. `kernel` may be kept and run again, so it must capture by value.
void custom_launch(const std::string& name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                   std::function<void(const KernelArguments&)> kernel);

}  // namespace tessera
