#include "autograd/ops/patches.h"

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"
#include "autograd/ops/windows.h"

namespace tessera {

using namespace detail;

namespace {

/// i64 [KH KW, L]: the pixels of each window, as row-major positions in the padded image.
Tensor patch_pixels(std::string_view op, const Shape& image, Size2 kernel, const UnfoldOptions& options,
                    Device device) {
  const SlidingWindows windows{sides(kernel), sides(options.stride), sides(options.padding), sides(options.dilation)};
  const Shape counts = windows.counts(op, image);
  const Tensor rows = windows.positions(0, counts[0], device).t().unsqueeze(1).unsqueeze(3);
  const Tensor columns = windows.positions(1, counts[1], device).t().unsqueeze(1);
  return (rows * (image.back() + 2 * options.padding.width) + columns).flatten(2).flatten(0, 1);
}

void require_shuffle(std::string_view op, const Tensor& x, int64_t factor) {
  if (array_of(x, op).rank() < 3) fail("{}: the input has shape {}; it must be [..., C, H, W]", op, x.shape());
  require_sides(op, "factor", {factor}, 1);
}

/// The product of the sizes before the last three.
int64_t image_count(const Tensor& x) { return with_last_sides(x.shape(), {1, 1, 1}).numel(); }

}  // namespace

Tensor unfold(const Tensor& x, Size2 kernel_size, const UnfoldOptions& options) {
  require_spatial("unfold", x, 2);
  const Tensor pixels = patch_pixels("unfold", x.shape(), kernel_size, options, x.device());
  const Tensor padded = options.padding == 0 ? x : pad(x, symmetric_padding(sides(options.padding)));
  return padded.flatten(-2).index_select(-1, pixels.flatten()).unflatten(-1, pixels.shape()).flatten(-3, -2);
}

Tensor fold(const Tensor& x, Size2 output_size, Size2 kernel_size, const UnfoldOptions& options) {
  const int rank = floating_array("fold", x).rank();
  require_sides("fold", "output size", sides(output_size), 1);
  const Tensor pixels = patch_pixels("fold", sides(output_size), kernel_size, options, x.device());
  if ((rank != 2 && rank != 3) || x.size(-2) % pixels.size(0) != 0 || x.size(-1) != pixels.size(1)) {
    fail("fold: the input has shape {}; for output size {} and kernel {} it must be [N, C * {}, {}], with or without N",
         x.shape(), output_size, kernel_size, pixels.size(0), pixels.size(1));
  }
  const Tensor values = x.unflatten(-2, {x.size(-2) / pixels.size(0), pixels.size(0)}).flatten(-2);
  const Shape padded{output_size.height + 2 * options.padding.height, output_size.width + 2 * options.padding.width};
  return zeros({}, x.options())
      .expand(with_last_sides(values.shape(), {padded.numel()}))
      .scatter_add(-1, pixels.flatten().expand(values.shape()), values)
      .unflatten(-1, padded)
      .narrow(-2, options.padding.height, output_size.height)
      .narrow(-1, options.padding.width, output_size.width)
      .contiguous();
}

Tensor pixel_shuffle(const Tensor& x, int64_t upscale_factor) {
  const int64_t r = upscale_factor;
  require_shuffle("pixel_shuffle", x, r);
  if (x.size(-3) % (r * r) != 0)
    fail("pixel_shuffle: the channels of input {} must be divisible by {}", x.shape(), r * r);
  if (r == 1) return x.clone();
  const int64_t channels = x.size(-3) / (r * r);
  return x.reshape({image_count(x), channels, r, r, x.size(-2), x.size(-1)})
      .permute({0, 1, 4, 2, 5, 3})
      .reshape(with_last_sides(x.shape(), {channels, x.size(-2) * r, x.size(-1) * r}));
}

Tensor pixel_unshuffle(const Tensor& x, int64_t downscale_factor) {
  const int64_t r = downscale_factor;
  require_shuffle("pixel_unshuffle", x, r);
  if (x.size(-2) % r != 0 || x.size(-1) % r != 0) {
    fail("pixel_unshuffle: the height and width of input {} must be divisible by {}", x.shape(), r);
  }
  if (r == 1) return x.clone();
  return x.reshape({image_count(x), x.size(-3), x.size(-2) / r, r, x.size(-1) / r, r})
      .permute({0, 1, 3, 5, 2, 4})
      .reshape(with_last_sides(x.shape(), {x.size(-3) * r * r, x.size(-2) / r, x.size(-1) / r}));
}

}  // namespace tessera
