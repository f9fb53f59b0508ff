#pragma once

#include <cmath>
#include <cstdint>

#include "core/array/array.h"
#include "core/ops/ops.h"
#include "core/portable/host_device.h"

namespace tessera::detail {

/// The sizes and strides of an [N, C, H, W] array.
struct ImageLayout {
  explicit ImageLayout(const Array& array)
      : batch(array.size(0)),
        channels(array.size(1)),
        height(array.size(2)),
        width(array.size(3)),
        batch_stride(array.stride(0)),
        channel_stride(array.stride(1)),
        row_stride(array.stride(2)),
        column_stride(array.stride(3)) {}

  TESSERA_HOST_DEVICE int64_t offset(int64_t n, int64_t c, int64_t row, int64_t column) const {
    return n * batch_stride + c * channel_stride + row * row_stride + column * column_stride;
  }

  int64_t batch, channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, column_stride;
};

/// Where the pixels of one image of op::Crop come from.
struct CropWindow {
  static constexpr int64_t outside = -1;

  TESSERA_HOST_DEVICE CropWindow(const int64_t* windows, int64_t n, bool reflects)
      : top(windows[3 * n]), left(windows[3 * n + 1]), flip(windows[3 * n + 2] != 0), reflect(reflects) {}

  TESSERA_HOST_DEVICE int64_t row(int64_t i, const ImageLayout& from) const { return resolve(top + i, from.height); }

  TESSERA_HOST_DEVICE int64_t column(int64_t j, const ImageLayout& from, const ImageLayout& to) const {
    return resolve(left + (flip ? to.width - 1 - j : j), from.width);
  }

  TESSERA_HOST_DEVICE int64_t resolve(int64_t position, int64_t size) const {
    if (position >= 0 && position < size) return position;
    if (!reflect) return outside;
    if (size == 1) return 0;
    const int64_t period = 2 * (size - 1);
    int64_t phase = position < 0 ? -position : position;
    if (phase >= period) phase %= period;
    return phase < size ? phase : period - phase;
  }

  int64_t top;
  int64_t left;
  bool flip;
  bool reflect;
};

/// One axis of op::Resize. Shrinking stretches the filter, so that every source pixel counts.
template <class A>
class ResizeAxis {
 public:
  using Filter = op::Resize::Filter;

  /// The source pixels of one output pixel.
  struct Taps {
    int64_t first;
    int64_t count;
    A centre;
    A total;
  };

  ResizeAxis(Filter filter, int64_t from, int64_t to)
      : filter_(filter),
        size_(from),
        scale_(static_cast<A>(from) / static_cast<A>(to)),
        support_(A(filter == Filter::bicubic ? 2 : 1) * (scale_ > 1 ? scale_ : 1)),
        squeeze_(scale_ > 1 ? 1 / scale_ : 1) {}

  TESSERA_HOST_DEVICE Taps taps(int64_t position) const {
    const A centre = scale_ * (static_cast<A>(position) + A(0.5));
    if (filter_ == Filter::nearest) return {clamped(centre, size_ - 1), 1, centre, 1};
    const int64_t first = clamped(centre - support_ + A(0.5), size_);
    Taps taps{first, clamped(centre + support_ + A(0.5), size_) - first, centre, 0};
    for (int64_t k = 0; k < taps.count; ++k) taps.total += response(taps, k);
    return taps;
  }

  TESSERA_HOST_DEVICE A weight(const Taps& taps, int64_t k) const { return response(taps, k) / taps.total; }

 private:
  TESSERA_HOST_DEVICE static int64_t clamped(A position, int64_t last) {
    const auto whole = static_cast<int64_t>(position);
    return whole < 0 ? 0 : whole > last ? last : whole;
  }

  TESSERA_HOST_DEVICE A response(const Taps& taps, int64_t k) const {
    if (filter_ == Filter::nearest) return 1;
    const A x = std::fabs((static_cast<A>(taps.first + k) - taps.centre + A(0.5)) * squeeze_);
    if (filter_ == Filter::bilinear) return x < 1 ? 1 - x : 0;
    // Keys' cubic with a = -1/2.
    if (x < 1) return (A(1.5) * x - A(2.5)) * x * x + 1;
    return x < 2 ? A(-0.5) * (((x - 5) * x + 8) * x - 4) : 0;
  }

  Filter filter_;
  int64_t size_;
  A scale_;
  A support_;
  A squeeze_;
};

}  // namespace tessera::detail
