#pragma once

#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "../autograd/tensor_tree.h"
#include "module_base.h"

namespace tessera {

namespace detail {

struct ModuleCall;

/// Marks a module as running, for the guard's lifetime.
class ModuleCallGuard {
 public:
  explicit ModuleCallGuard(nn::ModuleBase& module);
  ~ModuleCallGuard();
  ModuleCallGuard(const ModuleCallGuard&) = delete;
  ModuleCallGuard& operator=(const ModuleCallGuard&) = delete;

  bool has_forward_hooks() const;
  std::vector<Tensor> run_with_hooks(std::vector<Tensor> inputs, TensorFunction forward) const;

 private:
  nn::ModuleBase& module_;
  std::shared_ptr<ModuleCall> outer_;
};

}  // namespace detail

namespace nn {

template <class Signature>
class ModuleOf;

/// The base class for a module with any signature. Override `forward`, but call the module itself so that hooks run.
template <class Result, class... Args>
class ModuleOf<Result(Args...)> : public ModuleBase {
 public:
  virtual Result forward(Args... args) = 0;
  Result operator()(Args... args);
};

template <class Result, class... Args>
Result ModuleOf<Result(Args...)>::operator()(Args... args) {
  const detail::ModuleCallGuard call(*this);
  if (!call.has_forward_hooks()) return forward(args...);

  // Only the tensors pass through the hooks. The other arguments and the rest of the result are kept here.
  std::tuple<detail::Kept<Args>...> arguments(args...);
  std::vector<Tensor> inputs = detail::take_tensors(arguments);
  const auto result = std::make_shared<Result>();
  const auto run = [this, arguments, waiting = std::weak_ptr(result)](const std::vector<Tensor>& tensors) {
    auto filled = arguments;
    detail::put_tensors(filled, tensors);
    Result value = std::apply([this](auto&... values) { return forward(values...); }, filled);
    std::vector<Tensor> outputs = detail::take_tensors(value);
    if (const auto caller = waiting.lock()) *caller = std::move(value);
    return outputs;
  };
  const std::vector<Tensor> outputs = call.run_with_hooks(std::move(inputs), run);
  detail::put_tensors(*result, outputs);
  return std::move(*result);
}

/// The base class for a module that maps one tensor to one tensor.
using Module = ModuleOf<Tensor(const Tensor&)>;

extern template class ModuleOf<Tensor(const Tensor&)>;

}  // namespace nn
}  // namespace tessera
