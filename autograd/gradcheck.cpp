#include "autograd/gradcheck.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "autograd/engine/tensor_impl.h"
#include "autograd/grad.h"
#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera {

using namespace detail;

namespace {

/// A leaf with the values of `tensor`, and its strides unless they broadcast.
Tensor leaf_copy(const Tensor& tensor) {
  const Array& source = array_of(tensor);
  if (source.is_broadcast()) return wrap(clone(source)).requires_grad_();
  const int64_t extent = extent_of(source.shape(), source.strides());
  const Array copy =
      Array::empty({extent}, source.dtype(), source.device()).as_strided(source.shape(), source.strides(), 0);
  copy_into(copy, source);
  return wrap(copy).requires_grad_();
}

/// jacobian[input][output element][input element]; empty for an input that is not checked.
using Jacobians = std::vector<std::vector<std::vector<double>>>;

Jacobians jacobians_by_backward(const Tensor& output, const std::vector<Tensor>& inputs) {
  Jacobians jacobians(inputs.size());
  for (int64_t row = 0; row < output.numel(); ++row) {
    std::vector<double> unit(static_cast<size_t>(output.numel()));
    unit[static_cast<size_t>(row)] = 1;
    if (output.requires_grad()) output.backward(from_vector(unit, output.shape(), output.options()), true);
    for (size_t index = 0; index < inputs.size(); ++index) {
      const Tensor& input = inputs[index];
      if (!input.defined() || !input.requires_grad()) continue;
      jacobians[index].push_back((input.grad().defined() ? input.grad() : zeros_like(input)).to_vector<double>());
      input.set_grad({});
    }
  }
  return jacobians;
}

}  // namespace

void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
               const GradcheckOptions& options) {
  std::vector<Tensor> leaves = inputs;
  std::vector<size_t> checked;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].defined() || !inputs[index].requires_grad()) continue;
    if (inputs[index].dtype() != DType::f64) {
      fail("gradcheck: input {} is {}; finite differences need f64", index, inputs[index].dtype());
    }
    leaves[index] = leaf_copy(inputs[index]);
    checked.push_back(index);
  }
  if (checked.empty()) fail("gradcheck: none of the {} inputs requires gradients", inputs.size());

  const auto evaluate = [&] {
    const ScopedValue same_draws(context().random, context().random);
    return function(leaves);
  };
  const GradModeGuard with_grad(true);
  const Jacobians jacobians = jacobians_by_backward(evaluate(), leaves);

  const NoGradGuard no_grad;
  for (const size_t index : checked) {
    const Tensor& input = leaves[index];
    const std::vector<double> values = input.to_vector<double>();
    const auto output_at = [&](size_t element, double shift) {
      std::vector<double> shifted = values;
      shifted[element] += shift;
      input.copy_(from_vector(shifted, input.shape()));
      return evaluate().to_vector<double>();
    };
    for (size_t element = 0; element < values.size(); ++element) {
      const std::vector<double> above = output_at(element, options.eps);
      const std::vector<double> below = output_at(element, -options.eps);
      for (size_t row = 0; row < above.size(); ++row) {
        const double numeric = (above[row] - below.at(row)) / (2 * options.eps);
        const double analytic = jacobians[index].at(row)[element];
        if (std::abs(analytic - numeric) <= options.atol + options.rtol * std::abs(numeric)) continue;
        fail(
            "gradcheck: d output[{}] / d input {}[{}] is {} by backward and {} by finite differences (row-major "
            "indices)",
            row, index, element, analytic, numeric);
      }
    }
    input.copy_(from_vector(values, input.shape()));
  }
}

void gradgradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
                   const GradcheckOptions& options) {
  const auto is_checked = [](const Tensor& input) { return input.defined() && input.requires_grad(); };
  if (std::ranges::none_of(inputs, is_checked)) {
    fail("gradgradcheck: none of the {} inputs requires gradients", inputs.size());
  }
  // The output's gradient is one more input.
  std::vector<Tensor> extended = inputs;
  {
    const GradModeGuard with_grad(true);
    const ScopedValue same_draws(context().random, context().random);
    const Tensor output = function(inputs);
    Generator generator(0);
    extended.push_back(
        randn(output.shape(), {.dtype = DType::f64, .device = output.device()}, generator).requires_grad_());
  }
  const auto gradients = [&](const std::vector<Tensor>& all) {
    const GradModeGuard with_grad(true);
    const std::vector<Tensor> arguments(all.begin(), all.end() - 1);
    std::vector<Tensor> checked;
    std::ranges::copy_if(arguments, std::back_inserter(checked), is_checked);
    std::vector<Tensor> flat = grad({function(arguments)}, checked,
                                    {.grad_outputs = {all.back()}, .create_graph = true, .allow_unused = true});
    for (size_t index = 0; index < flat.size(); ++index) {
      flat[index] = (flat[index].defined() ? flat[index] : zeros_like(checked[index])).flatten();
    }
    return cat(flat);
  };
  gradcheck(gradients, extended, options);
}

}  // namespace tessera
