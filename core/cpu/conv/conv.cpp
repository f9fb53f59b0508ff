#include "core/cpu/conv/conv.h"

#include "core/cpu/kernels.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/widen.h"

namespace tessera::detail::cpu {
namespace {

bool suits_onednn(ConvPass pass, const Convolution& conv) {
  // oneDNN vectorises this gradient over channels, so with few of them most of its lanes are empty.
  const bool is_narrow = pass == ConvPass::input_grad && conv.groups == 1 && conv.x.size(1) < 16;
  return !is_narrow && conv.y.numel() / conv.y.size(1) * conv.weight.numel() >= onednn::least_multiply_adds;
}

bool try_bf16(ConvPass pass, const Convolution& conv) {
  if (conv.x.dtype() != DType::bf16) return false;
  const onednn::Bf16Instructions instructions = onednn::bf16_instructions();
  // AVX512-BF16 doubles the rate of a direct convolution, and Winograd's method in f32 more than doubles it.
  const bool is_winograd_faster = instructions == onednn::Bf16Instructions::avx512 && suits_winograd(conv);
  return instructions != onednn::Bf16Instructions::none && !is_winograd_faster && !suits_direct(pass, conv) &&
         suits_onednn(pass, conv) && onednn::try_run(pass, conv);
}

void convolve(ConvPass pass, const Convolution& conv) {
  if (try_winograd(pass, conv) || try_direct(pass, conv)) return;
  if (conv.x.dtype() == DType::f32 && suits_onednn(pass, conv) && onednn::try_run(pass, conv)) return;
  convolve_patches(pass, conv);
}

Convolution arrays_of(const op::Conv2d& args) { return {args.geometry, args.x, args.weight, args.y, args.bias}; }
Convolution arrays_of(const op::Conv2dInputGrad& args) { return {args.geometry, args.dx, args.weight, args.dy}; }
Convolution arrays_of(const op::Conv2dWeightGrad& args) { return {args.geometry, args.x, args.dweight, args.dy}; }

template <ConvPass Pass, class Args>
void run_pass(const Args& args) {
  if (try_bf16(Pass, arrays_of(args))) return;
  const auto kernel = [](const Args& wide) { convolve(Pass, arrays_of(wide)); };
  run_widened(args, kernel, kernel);
}

}  // namespace

Array permuted_copy(const Array& source, const Shape& order) {
  const Array permuted = source.permute(order);
  Array copy = Array::empty(permuted.shape(), source.dtype(), source.device());
  copy_array(copy, permuted);
  return copy;
}

void run(const op::Conv2d& args, const Launch& /*work*/) { run_pass<ConvPass::forward>(args); }

void run(const op::Conv2dInputGrad& args, const Launch& /*work*/) { run_pass<ConvPass::input_grad>(args); }

void run(const op::Conv2dWeightGrad& args, const Launch& /*work*/) {
  run_pass<ConvPass::weight_grad>(args);
  if (args.dbias.defined()) run(op::Reduce{.x = args.dy, .out = args.dbias.unsqueeze(0).unsqueeze(2).unsqueeze(3)}, {});
}

}  // namespace tessera::detail::cpu
