#include "core/cpu/onednn/onednn.h"
#include "core/cpu/onednn/primitive.h"

namespace tessera::detail::cpu::onednn {
namespace {

using Sizes = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;
constexpr auto direct = dnnl::algorithm::convolution_direct;

Layout image_layout(const Array& images) {
  return {Sizes(images.shape().begin(), images.shape().end()), type_of(images.dtype()), Tag::nhwc};
}

Layout weight_layout(const Array& weight, int64_t groups) {
  Sizes sizes(weight.shape().begin(), weight.shape().end());
  if (groups == 1) return {sizes, type_of(weight.dtype()), Tag::oihw};
  sizes[0] /= groups;
  sizes.insert(sizes.begin(), groups);
  return {sizes, type_of(weight.dtype()), Tag::goihw};
}

Recipe describe_pass(ConvPass pass, const Convolution& conv) {
  const Layout x = image_layout(conv.x);
  const Layout y = image_layout(conv.y);
  const Layout weight = weight_layout(conv.weight, conv.groups);
  const Layout blocked = any_layout(weight, conv.x.dtype());
  const Layout bias = conv.bias.defined() ? strided({conv.y.size(1)}, {1}, conv.bias.dtype()) : Layout();
  const Sizes stride{conv.stride.height, conv.stride.width};
  const Sizes gaps{conv.dilation.height - 1, conv.dilation.width - 1};
  const Sizes padding{conv.padding.height, conv.padding.width};

  const auto forward =
      describe_forward<dnnl::convolution_forward>(base_attributes(), dnnl::prop_kind::forward_training, direct, x,
                                                  blocked, bias, y, stride, gaps, padding, padding);
  if (pass == ConvPass::input_grad) {
    return {describe_backward<dnnl::convolution_backward_data>(forward, direct, x, blocked, y, stride, gaps, padding,
                                                               padding),
            {{DNNL_ARG_DIFF_SRC, x, true}, {DNNL_ARG_WEIGHTS, weight}, {DNNL_ARG_DIFF_DST, y}}};
  }
  if (pass == ConvPass::weight_grad) {
    const Layout blocked_grad = any_layout(weight, conv.weight.dtype());
    return {describe_backward<dnnl::convolution_backward_weights>(forward, direct, x, blocked_grad, y, stride, gaps,
                                                                  padding, padding),
            {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_WEIGHTS, weight, true}, {DNNL_ARG_DIFF_DST, y}}};
  }
  Recipe recipe{forward, {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, weight}, {DNNL_ARG_DST, y, true}}};
  if (conv.bias.defined()) recipe.arguments.push_back({DNNL_ARG_BIAS, bias});
  return recipe;
}

/// Whether some window sees only padding. That is rare, so it is left to the general kernel.
bool has_wide_padding(const Convolution& conv) {
  return conv.padding.height > (conv.weight.size(2) - 1) * conv.dilation.height ||
         conv.padding.width > (conv.weight.size(3) - 1) * conv.dilation.width;
}

/// On AMX, oneDNN 2.6 is also wrong for some dilations, and before 3.2 its buffer is too small for some strides.
bool is_safe_in_bf16(const Convolution& conv) {
  if (conv.weight.size(1) % tile_width != 0 || conv.weight.size(0) / conv.groups % tile_width != 0) return false;
  constexpr bool handles_strides = DNNL_VERSION_MAJOR * 100 + DNNL_VERSION_MINOR >= 302;
  return bf16_instructions() != Bf16Instructions::amx ||
         (conv.dilation == Size2(1) && (handles_strides || conv.stride == Size2(1)));
}

}  // namespace

bool try_run(ConvPass pass, const Convolution& conv) {
  if (has_wide_padding(conv) || (conv.x.dtype() == DType::bf16 && !is_safe_in_bf16(conv))) return false;
  std::vector<int64_t> key{dnnl_convolution, static_cast<int64_t>(pass), conv.bias.defined() ? 1 : 0};
  for (const DType dtype : {conv.x.dtype(), conv.weight.dtype()}) key.push_back(static_cast<int64_t>(dtype));
  for (const Size2 size : {conv.stride, conv.padding, conv.dilation}) key.insert(key.end(), {size.height, size.width});
  for (const Shape& shape : {conv.x.shape(), conv.weight.shape()}) key.insert(key.end(), shape.begin(), shape.end());
  return run_cached(std::move(key), [&] { return describe_pass(pass, conv); },
                    {conv.x.data(), conv.weight.data(), conv.y.data(), conv.bias.data()});
}

}  // namespace tessera::detail::cpu::onednn
