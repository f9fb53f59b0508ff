#pragma once

#include <string_view>

#include "core/array/array.h"
#include "data/transforms.h"

// Helpers that the image transforms share.
namespace tessera::detail {

/// Throws, naming `op`, unless both sides are at least `least` and of a sane size.
void check_sides(std::string_view op, std::string_view what, Size2 sides, int64_t least);
void check_probability(std::string_view op, std::string_view what, double p);

/// The batch's first tensor, which must be [N, C, H, W].
Array images_of(std::string_view op, const data::Batch& batch);

/// Channels-last, which costs these kernels nothing and is what convolutions want.
Array empty_images(const Array& like, Size2 size, DType dtype);

struct Box {
  int64_t top = 0;
  int64_t left = 0;
  Size2 size = 0;
};

/// A view of that part of each image.
Array inside(const Array& images, const Box& box);

/// Resamples u8 or floating images, keeping the dtype: one box of each, or with no boxes the whole of them.
Array resized(std::string_view op, const Array& images, Size2 size, data::InterpolationMode mode,
              const std::vector<Box>& boxes = {});

}  // namespace tessera::detail
