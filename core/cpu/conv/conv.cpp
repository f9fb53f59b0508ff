#include "core/cpu/conv/conv.h"

#include "core/cpu/kernels.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/widen.h"

namespace tessera::detail::cpu {
namespace {

void convolve(ConvPass pass, const Convolution& conv) {
  if (try_winograd(pass, conv) || try_direct(pass, conv)) return;
  // oneDNN vectorises this gradient over channels, so with few of them most of its lanes are empty.
  const bool is_narrow = pass == ConvPass::input_grad && conv.groups == 1 && conv.x.size(1) < 16;
  const bool is_tiny = conv.y.numel() / conv.y.size(1) * conv.weight.numel() < onednn::least_multiply_adds;
  if (conv.x.dtype() == DType::f32 && !is_narrow && !is_tiny && onednn::try_run(pass, conv)) return;
  convolve_patches(pass, conv);
}

void forward(const op::Conv2d& geometry, const Launch& work) {
  const Array bias = work.inputs.size() > 2 ? work.inputs[2] : Array();
  convolve(ConvPass::forward, {geometry, work.inputs[0], work.inputs[1], work.outputs[0], bias});
}

void input_grad(const op::Conv2dInputGrad& geometry, const Launch& work) {
  convolve(ConvPass::input_grad, {geometry, work.outputs[0], work.inputs[1], work.inputs[0]});
}

void weight_grad(const op::Conv2dWeightGrad& geometry, const Launch& work) {
  const Array& dy = work.inputs[0];
  convolve(ConvPass::weight_grad, {geometry, work.inputs[1], work.outputs[0], dy});
  if (work.outputs.size() < 2 || !work.outputs[1].defined()) return;
  const op::Reduce sum;
  run(sum, {.op = sum, .inputs = {dy}, .outputs = {work.outputs[1].unsqueeze(0).unsqueeze(2).unsqueeze(3)}});
}

}  // namespace

Array permuted_copy(const Array& source, const Shape& order) {
  const Array permuted = source.permute(order);
  Array copy = Array::empty(permuted.shape(), source.dtype(), source.device());
  copy_array(copy, permuted);
  return copy;
}

void run(const op::Conv2d& attributes, const Launch& work) { run_widened(attributes, work, forward, forward); }

void run(const op::Conv2dInputGrad& attributes, const Launch& work) {
  run_widened(attributes, work, input_grad, input_grad);
}

void run(const op::Conv2dWeightGrad& attributes, const Launch& work) {
  run_widened(attributes, work, weight_grad, weight_grad);
}

}  // namespace tessera::detail::cpu
