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

void forward(const op::Conv2d& args) {
  convolve(ConvPass::forward, {args.geometry, args.x, args.weight, args.y, args.bias});
}

void input_grad(const op::Conv2dInputGrad& args) {
  convolve(ConvPass::input_grad, {args.geometry, args.dx, args.weight, args.dy});
}

void weight_grad(const op::Conv2dWeightGrad& args) {
  convolve(ConvPass::weight_grad, {args.geometry, args.x, args.dweight, args.dy});
  if (args.dbias.defined()) run(op::Reduce{.x = args.dy, .out = args.dbias.unsqueeze(0).unsqueeze(2).unsqueeze(3)}, {});
}

}  // namespace

Array permuted_copy(const Array& source, const Shape& order) {
  const Array permuted = source.permute(order);
  Array copy = Array::empty(permuted.shape(), source.dtype(), source.device());
  copy_array(copy, permuted);
  return copy;
}

void run(const op::Conv2d& args, const Launch& /*work*/) { run_widened(args, forward, forward); }

void run(const op::Conv2dInputGrad& args, const Launch& /*work*/) { run_widened(args, input_grad, input_grad); }

void run(const op::Conv2dWeightGrad& args, const Launch& /*work*/) { run_widened(args, weight_grad, weight_grad); }

}  // namespace tessera::detail::cpu
