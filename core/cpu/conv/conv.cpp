#include "core/cpu/conv/conv.h"

#include "core/cpu/kernels.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/widen.h"
#include "core/graph/fusions/relu_pool.h"

namespace tessera::detail::cpu {
namespace {

bool suits_onednn(ConvPass pass, const Convolution& conv) {
  // oneDNN vectorises this gradient over channels, so with few of them most of its lanes are empty.
  const bool is_thin = pass == ConvPass::input_grad && conv.groups == 1 && conv.x.size(1) < 16;
  return !is_thin && conv.y.numel() / conv.y.size(1) * conv.weight.numel() >= onednn::least_multiply_adds;
}

bool try_bf16(ConvPass pass, const Convolution& conv) {
  if (conv.x.dtype() != DType::bf16) return false;
  const onednn::Bf16Instructions instructions = onednn::bf16_instructions();
  // Winograd's method in f32 is about as fast as a direct convolution on AVX512-BF16.
  const bool keeps_winograd = instructions == onednn::Bf16Instructions::avx512 && suits_winograd(conv);
  return instructions != onednn::Bf16Instructions::none && !keeps_winograd && !suits_direct(conv) &&
         suits_onednn(pass, conv) && onednn::try_run(pass, conv);
}

Convolution arrays_of(const op::Conv2d& args) { return {args.geometry, args.x, args.weight, args.y, args.bias}; }
Convolution arrays_of(const op::Conv2dInputGrad& args) { return {args.geometry, args.dx, args.weight, args.dy}; }
Convolution arrays_of(const op::Conv2dWeightGrad& args) { return {args.geometry, args.x, args.dweight, args.dy}; }

/// The kernels that need f32 or f64 arrays.
template <ConvPass Pass, class Args>
void convolve_wide(const Args& args) {
  const Convolution conv = arrays_of(args);
  if (Pass == ConvPass::forward && suits_direct(conv)) return direct_forward(conv);
  if (conv.x.dtype() == DType::f32 && suits_onednn(Pass, conv) && onednn::try_run(Pass, conv)) return;
  convolve_patches(Pass, conv);
}

template <ConvPass Pass, class Args>
void convolve(const Args& args) {
  const Convolution conv = arrays_of(args);
  if (try_bf16(Pass, conv) || try_winograd(Pass, conv) || try_batched_direct(Pass, conv)) return;
  run_widened(args, convolve_wide<Pass, Args>, convolve_wide<Pass, Args>);
}

bool try_run(const op::Conv2dReluPool& args, const Launch& /*work*/) {
  Convolution conv = arrays_of(args.conv);
  conv.winners = args.winners;
  return try_batched_direct(ConvPass::forward, conv);
}

bool try_run(const op::Conv2dReluPoolWeightGrad& args, const Launch& /*work*/) {
  Convolution conv = arrays_of(args.grad);
  conv.winners = args.winners;
  if (!suits_direct(conv)) return false;
  direct_weight_grad(conv, args.grad.dbias);
  return true;
}

const FusedKernel<op::Conv2dReluPool, try_run> fused_conv_relu_pool(kernels());
const FusedKernel<op::Conv2dReluPoolWeightGrad, try_run> fused_conv_relu_pool_weight_grad(kernels());

}  // namespace

Array permuted_copy(const Array& source, const Shape& order) {
  const Array permuted = source.permute(order);
  Array copy = Array::empty(permuted.shape(), source.dtype(), source.device());
  copy_array(copy, permuted);
  return copy;
}

void run(const op::Conv2d& args, const Launch& /*work*/) { convolve<ConvPass::forward>(args); }

void run(const op::Conv2dInputGrad& args, const Launch& /*work*/) { convolve<ConvPass::input_grad>(args); }

void run(const op::Conv2dWeightGrad& args, const Launch& work) {
  if (suits_direct(arrays_of(args))) return direct_weight_grad(arrays_of(args), args.dbias);
  convolve<ConvPass::weight_grad>(args);
  if (args.dbias.defined())
    run(op::Reduce{.x = args.dy, .out = args.dbias.unsqueeze(0).unsqueeze(2).unsqueeze(3)}, work);
}

}  // namespace tessera::detail::cpu
