#include "data/augmentation/images.h"

#include <algorithm>
#include <cmath>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"

namespace tessera::detail {
namespace {

/// Far above any image, and low enough that arithmetic on sides cannot overflow.
constexpr int64_t max_side = 1 << 20;

op::Resize::Filter filter_for(data::InterpolationMode mode) {
  using enum op::Resize::Filter;
  if (mode == data::InterpolationMode::nearest_exact) return nearest;
  return mode == data::InterpolationMode::bilinear ? bilinear : bicubic;
}

}  // namespace

void check_sides(std::string_view op, std::string_view what, Size2 sides, int64_t least) {
  if (std::min(sides.height, sides.width) < least || std::max(sides.height, sides.width) > max_side) {
    fail("{}: the {} is {}; each side must be from {} to {}", op, what, sides, least, max_side);
  }
}

void check_probability(std::string_view op, std::string_view what, double p) {
  if (std::isnan(p) || p < 0 || p > 1) fail("{}: {} is {}; it must be from 0 to 1", op, what, p);
}

Array images_of(std::string_view op, const data::Batch& batch) {
  if (batch.tensors.empty()) fail("{}: the batch has no tensors; its first must hold the images", op);
  const Array& images = array_of(batch.tensors[0], op);
  if (images.rank() != 4 || std::min({images.size(1), images.size(2), images.size(3)}) == 0) {
    fail("{}: the batch's first tensor is {}; it must hold images, [N, C, H, W]", op, images.shape());
  }
  return images;
}

Array empty_images(const Array& like, Size2 size, DType dtype) {
  return Array::empty_channels_last({like.size(0), like.size(1), size.height, size.width}, dtype, like.device());
}

Array inside(const Array& images, const Box& box) {
  return images.narrow(2, box.top, box.size.height).narrow(3, box.left, box.size.width);
}

Array resized(std::string_view op, const Array& images, Size2 size, data::InterpolationMode mode,
              const std::vector<Box>& boxes) {
  const bool is_bytes = images.dtype() == DType::u8;
  if (!is_bytes && !is_floating_point(images.dtype())) {
    fail("{}: the images are {}; they must be u8 or floating", op, images.dtype());
  }
  Array out = empty_images(images, size, is_bytes ? DType::f32 : images.dtype());
  const op::Resize::Filter filter = filter_for(mode);
  if (boxes.empty() && out.numel() > 0) launch(op::Resize{.filter = filter, .x = images, .y = out});
  for (int64_t i = 0; i < std::ssize(boxes); ++i) {
    launch(op::Resize{.filter = filter, .x = inside(images.narrow(0, i, 1), boxes[i]), .y = out.narrow(0, i, 1)});
  }
  if (!is_bytes) return out;
  map_into(out, Fn::round, {out});
  return map(Fn::clamp, {out, 0, 255}, DType::u8);
}

}  // namespace tessera::detail
