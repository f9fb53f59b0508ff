#include "data/augmentation/image_operations.h"

#include <cmath>
#include <functional>
#include <numbers>

#include "autograd/engine/tensor_impl.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "core/dispatch/launch.h"
#include "core/ops/ops.h"

namespace tessera::detail {
namespace {

using Edits = std::vector<ImageEdit>;
using enum ImageOperation;

/// [N, 1, 1, 1], like `images`.
Tensor per_image(const Tensor& images, const Edits& edits, const std::function<double(const ImageEdit&)>& value) {
  std::vector<double> values;
  for (const ImageEdit& edit : edits) values.push_back(value(edit));
  return from_vector(values, {std::ssize(values), 1, 1, 1}, images.options());
}

Tensor stretched(const Tensor& images) {
  const Tensor low = images.amin({2, 3}, true).to(DType::f64);
  const Tensor high = images.amax({2, 3}, true).to(DType::f64);
  const Tensor scale = 255 / (high - low);
  return where(high > low, images * scale - low * scale, images);
}

Tensor equalized(const Tensor& images) {
  const TensorOptions wide{.dtype = DType::f64, .device = images.device()};
  const Tensor pixels = images.flatten(2).to(DType::i64);
  const Tensor histogram = zeros({pixels.size(0), pixels.size(1), 256}, wide);
  launch(op::ScatterAdd{.dim = 2,
                        .source = array_of(ones({}, wide).expand(pixels.shape())),
                        .index = array_of(pixels),
                        .out = array_of(histogram)});
  Tensor at_most = histogram.clone();
  for (int64_t shift = 1; shift < 256; shift *= 2) {
    at_most.slice(2, shift).add_(at_most.slice(2, 0, -shift).clone());
  }
  const Tensor step = floor_divide(pixels.size(2) - histogram.gather(2, pixels.amax(2, true)), 255);
  const Tensor table = floor_divide(at_most - histogram + floor_divide(step, 2), step);
  return where(step > 0, table, arange(256, wide)).gather(2, pixels).reshape(images.shape());
}

/// In 16-bit fixed point, which f32 holds exactly.
Tensor grey(const Tensor& images) {
  const auto channel = [&](int64_t index) { return images.narrow(1, index, 1); };
  return floor((channel(0) * 19595 + channel(1) * 38470 + channel(2) * 7471 + 32768) / 65536);
}

/// The border stays as it is.
Tensor smoothed(const Tensor& images) {
  Tensor out = images.clone();
  if (images.size(2) < 3 || images.size(3) < 3) return out;
  const auto shifted = [](const Tensor& x, int64_t row, int64_t column) {
    return x.narrow(2, row, x.size(2) - 2).narrow(3, column, x.size(3) - 2);
  };
  const Tensor sum = shifted(images, 1, 1) * 4;
  for (int64_t tap = 0; tap < 9; ++tap) sum.add_(shifted(images, tap / 3, tap % 3));
  shifted(out, 1, 1).copy_(round(sum / 13));
  return out;
}

/// Interpolates between `plain` and the images, or extrapolates beyond them.
Tensor enhanced(const Tensor& images, const Edits& edits, const TensorOrScalar& plain) {
  return plain + per_image(images, edits, [](const ImageEdit& e) { return 1 + 0.9 * e.level; }) * (images - plain);
}

/// An output point (x, y) comes from (m0 x + m1 y + m2, m3 x + m4 y + m5).
std::array<double, 6> source_map(const ImageEdit& edit, double width, double height) {
  if (edit.operation == shear_x) return {1, 0.3 * edit.level, 0, 0, 1, 0};
  if (edit.operation == shear_y) return {1, 0, 0, 0.3 * edit.level, 1, 0};
  if (edit.operation == translate_x) return {1, 0, 0.45 * edit.level * width, 0, 1, 0};
  if (edit.operation == translate_y) return {1, 0, 0, 0, 1, 0.45 * edit.level * height};
  const double c = std::cos(edit.level * std::numbers::pi / 6);
  const double s = std::sin(edit.level * std::numbers::pi / 6);
  return {c, -s, (width - c * width + s * height) / 2, s, c, (height - s * width - c * height) / 2};
}

/// The four source pixels along one axis, for each output pixel.
struct Taps {
  Taps(const Tensor& position, int64_t size) : is_inside(logical_and(position >= 0, position < size)) {
    const Tensor before = floor(position - 0.5);
    const Tensor d = (position - 0.5 - before).to(DType::f32);
    const Tensor e = 1 - d;
    // Keys' cubic with a = -1.
    weight = {-d * e * e, e * (1 + d * e), d * (1 + d * e), -d * d * e};
    for (int tap = 0; tap < 4; ++tap) index[tap] = clamp(before + (tap - 1), 0, size - 1).to(DType::i64);
  }

  Tensor is_inside;
  std::array<Tensor, 4> index;
  std::array<Tensor, 4> weight;
};

Tensor warped(const Tensor& images, const Edits& edits, std::array<uint8_t, 3> fill) {
  const int64_t height = images.size(2);
  const int64_t width = images.size(3);
  const TensorOptions wide{.dtype = DType::f64, .device = images.device()};
  std::vector<double> values;
  for (const ImageEdit& edit : edits) {
    const auto map = source_map(edit, static_cast<double>(width), static_cast<double>(height));
    values.insert(values.end(), map.begin(), map.end());
  }
  const std::vector<Tensor> m = from_vector(values, {images.size(0), 6, 1, 1}, wide).split(1, 1);
  const Tensor x = arange(width, wide) + 0.5;
  const Tensor y = arange(height, wide).unsqueeze(1) + 0.5;
  const Taps columns((m[0] * x + m[1] * y + m[2]).flatten(2), width);
  const Taps rows((m[3] * x + m[4] * y + m[5]).flatten(2), height);

  const Tensor pixels = images.flatten(2).contiguous();
  // Keeps a flat area, whose weights may sum to just under 1, from being truncated to the level below.
  const Tensor sum = full(pixels.shape(), 1e-3, pixels.options());
  for (int row = 0; row < 4; ++row) {
    const Tensor start = rows.index[row] * width;
    for (int column = 0; column < 4; ++column) {
      const Tensor taken = pixels.gather(2, (start + columns.index[column]).expand(pixels.shape()));
      sum.add_(taken.mul_(rows.weight[row] * columns.weight[column]));
    }
  }
  const Tensor outside = from_vector(std::vector(fill.begin(), fill.end()), {3, 1}, pixels.options());
  return where(logical_and(rows.is_inside, columns.is_inside), sum, outside).reshape(images.shape());
}

/// Takes and returns floating images. The result is not clamped.
Tensor edited(const Tensor& images, const Edits& edits, std::array<uint8_t, 3> fill) {
  const auto whole_part = [&](double most) {
    return per_image(images, edits, [most](const ImageEdit& e) { return std::floor(most * std::abs(e.level)); });
  };
  switch (edits.front().operation) {
    case autocontrast:
      return stretched(images);
    case equalize:
      return equalized(images);
    case invert:
      return 255 - images;
    case posterize: {
      const Tensor step = round(pow(2, 4 + whole_part(4)));
      return floor(images / step) * step;
    }
    case solarize:
      return where(images < 256 - whole_part(256), images, 255 - images);
    case solarize_add:
      return where(images < 128, images + whole_part(110), images);
    case colour:
      return enhanced(images, edits, grey(images));
    case contrast: {
      const Tensor total = grey(images).to(DType::f64).sum({1, 2, 3}, true);
      return enhanced(images, edits, floor(total / (images.size(2) * images.size(3)) + 0.5).to(DType::f32));
    }
    case brightness:
      return enhanced(images, edits, 0);
    case sharpness:
      return enhanced(images, edits, smoothed(images));
    default:
      return warped(images, edits, fill);
  }
}

}  // namespace

Tensor edit_images(const Tensor& images, const Edits& edits, std::array<uint8_t, 3> fill) {
  return clamp(edited(images.to(DType::f32), edits, fill), 0, 255).to(DType::u8);
}

}  // namespace tessera::detail
