#include "autograd/ops/pointwise.h"

#include <algorithm>
#include <array>
#include <string>

#include "autograd/custom.h"
#include "autograd/ops/creation.h"

namespace tessera::detail {

Promoted promote(std::string_view op, std::initializer_list<const TensorOrScalar*> arguments, Domain domain) {
  const Operands operands = prepare_operands(op, arguments);
  Promoted promoted{.dtype =
                        domain == Domain::real && !is_floating_point(operands.dtype) ? DType::f32 : operands.dtype};
  const DType wide = compute_type(promoted.dtype);
  const std::array values{&operands.a, &operands.b, &operands.c};
  const auto* placed = std::find_if(values.begin(), values.end(), [](const Operand* x) { return x->array.defined(); });
  const Device device = placed == values.end() ? Device::cpu() : (*placed)->array.device();

  const std::array results{&promoted.a, &promoted.b, &promoted.c};
  for (size_t i = 0; i < operands.tensors.size(); ++i) {
    const Tensor& tensor = operands.tensors[i];
    *results.at(i) = tensor.defined() ? tensor.to(device, wide)
                                      : full({}, values.at(i)->constant, {.dtype = wide, .device = device});
  }
  return promoted;
}

DType real_result(std::string_view op, const Tensor& x) {
  const DType dtype = array_of(x, op).dtype();
  return is_floating_point(dtype) ? dtype : DType::f32;
}

Tensor with_slope(std::string_view op, const Tensor& x, const UnaryFormula& value, UnaryFormula slope) {
  return custom_op(
      std::string(op), {x},
      [&](FunctionContext& context) {
        context.save_for_backward({x});
        return value(x);
      },
      [slope = std::move(slope)](FunctionContext& context, const Tensor& grad) {
        const Tensor& input = context.saved_tensors()[0];
        const DType wide = compute_type(input.dtype());
        return std::vector{grad.to(wide) * slope(input.to(wide))};
      });
}

Tensor with_slopes(std::string_view op, const Tensor& a, const Tensor& b, const BinaryFormula& value,
                   BinaryFormula slope_a, BinaryFormula slope_b) {
  const Shape shape = broadcast_shapes(op, a.shape(), b.shape());
  const std::vector inputs{a.expand(shape), b.expand(shape)};
  return custom_op(
      std::string(op), inputs,
      [&](FunctionContext& context) {
        context.save_for_backward(inputs);
        return value(inputs[0], inputs[1]);
      },
      [slopes = std::array{std::move(slope_a), std::move(slope_b)}](FunctionContext& context, const Tensor& grad) {
        const std::vector<Tensor>& saved = context.saved_tensors();
        std::vector<Tensor> grads(slopes.size());
        for (size_t i = 0; i < slopes.size(); ++i) {
          if (context.needs_input_grad(i)) grads[i] = grad * slopes.at(i)(saved[0], saved[1]);
        }
        return grads;
      });
}

}  // namespace tessera::detail
