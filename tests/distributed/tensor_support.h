#pragma once

#include <functional>
#include <memory>

#include "autograd/ops.h"
#include "distributed/parallel.h"
#include "nn/module.h"
#include "tests/distributed/ranks.h"

namespace tessera::test {

using ModelFactory = std::function<std::shared_ptr<nn::Module>()>;

/// A model whose layers and forward function a test writes in place.
class Handmade : public nn::Module {
 public:
  using ModuleBase::add;
  using ModuleBase::parameter;
  Tensor forward(const Tensor& x) override { return run(x); }

  std::function<Tensor(const Tensor&)> run;
};

/// The same on every rank, and from call to call.
inline Tensor fixed_noise(const Shape& shape) {
  Generator generator(5);
  return randn(shape, {.dtype = DType::f64}, generator);
}

inline std::shared_ptr<nn::Module> seeded_f64(const ModelFactory& make, Device device) {
  manual_seed(11);
  std::shared_ptr<nn::Module> model = make();
  model->to(DType::f64);
  model->to(device);
  return model;
}

/// `value` on every rank, stacked.
inline Tensor from_all_ranks(const dist::ProcessGroup& group, const Tensor& value) {
  const Tensor all = stack(std::vector(static_cast<size_t>(group.size()), value.detach())).contiguous();
  group.all_gather(all, value.detach().contiguous());
  return all;
}

inline constexpr Tolerance f64_rounding{.rtol = 1e-10, .atol = 1e-12};

inline void expect_same_state(const dist::Parallel& parallel, const nn::ModuleBase& dense) {
  const StateDict exported = parallel.model().state_dict();
  for (const auto& [name, value] : dense.state_dict()) expect(equal(exported.at(name).cpu(), value.cpu()), name);
  for (const auto& [name, parameter] : dense.named_parameters()) {
    const Tensor grad = parallel.full_grad(parallel.model().get_parameter(name));
    expect(grad.defined() == parameter.grad().defined(), "whether there is a gradient for " + name);
    if (grad.defined()) expect_close(grad, parameter.grad(), f64_rounding, "the gradient of " + name);
  }
}

/// With all the ranks on the tensor axis, the model has the dense one's weights, output and gradients.
inline void expect_as_dense(const dist::ProcessGroup& group, const ModelFactory& make, const Tensor& input,
                            const dist::ParallelOptions& options) {
  const auto dense = seeded_f64(make, group.device());
  const auto split = seeded_f64(make, group.device());
  const dist::Parallel parallel = dist::parallelize(*split, dist::Mesh(group, {.tensor = group.size()}), options);

  const auto pass = [&](nn::Module& model) {
    const SamplePositionGuard position({});
    const Tensor x = input.to(group.device()).clone().requires_grad_(is_floating_point(input.dtype()));
    const Tensor y = model(x);
    y.backward(fixed_noise(y.shape()).to(y.device()));
    return std::pair(y, x.grad());
  };
  const auto [expected, expected_grad] = pass(*dense);
  const auto [output, input_grad] = pass(*split);
  expect_close(output, expected, f64_rounding, "the output");
  if (expected_grad.defined()) expect_close(input_grad, expected_grad, f64_rounding, "the input's gradient");
  expect_same_state(parallel, *dense);
}

}  // namespace tessera::test
