#include "core/cpu/onednn/onednn.h"
#include "core/cpu/onednn/primitive.h"

namespace tessera::detail::cpu::onednn {
namespace {

using Sizes = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;
constexpr auto f32 = dnnl::memory::data_type::f32;
constexpr auto direct = dnnl::algorithm::convolution_direct;

Layout image_layout(const Array& images) {
  return {Sizes(images.shape().begin(), images.shape().end()), f32, Tag::nhwc};
}

Layout weight_layout(const Array& weight, int64_t groups) {
  Sizes sizes(weight.shape().begin(), weight.shape().end());
  if (groups == 1) return {sizes, f32, Tag::oihw};
  sizes[0] /= groups;
  sizes.insert(sizes.begin(), groups);
  return {sizes, f32, Tag::goihw};
}

Recipe describe_pass(ConvPass pass, const Convolution& conv) {
  const Layout x = image_layout(conv.x);
  const Layout y = image_layout(conv.y);
  const Layout weight = weight_layout(conv.weight, conv.groups);
  const Layout blocked = any_layout(weight);
  const Layout bias = conv.bias.defined() ? strided({conv.y.size(1)}, {1}) : Layout();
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
    return {describe_backward<dnnl::convolution_backward_weights>(forward, direct, x, blocked, y, stride, gaps, padding,
                                                                  padding),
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

}  // namespace

bool try_run(ConvPass pass, const Convolution& conv) {
  if (has_wide_padding(conv)) return false;
  std::vector<int64_t> key{dnnl_convolution, static_cast<int64_t>(pass), conv.bias.defined() ? 1 : 0};
  for (const Size2 size : {conv.stride, conv.padding, conv.dilation}) key.insert(key.end(), {size.height, size.width});
  for (const Shape& shape : {conv.x.shape(), conv.weight.shape()}) key.insert(key.end(), shape.begin(), shape.end());
  return run_cached(std::move(key), [&] { return describe_pass(pass, conv); },
                    {conv.x.data(), conv.weight.data(), conv.y.data(), conv.bias.data()});
}

}  // namespace tessera::detail::cpu::onednn
