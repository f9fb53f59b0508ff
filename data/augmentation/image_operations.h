#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "autograd/tensor.h"

// RandAugment's operations on u8 RGB images, with Pillow's arithmetic. They are composed of tensor operations, so they
// run on any device without waiting for it, and no image's result depends on the others.
namespace tessera::detail {

enum class ImageOperation : uint8_t {
  autocontrast,
  equalize,
  invert,
  posterize,
  solarize,
  solarize_add,
  colour,
  contrast,
  brightness,
  sharpness,
  // The geometric operations.
  rotate,
  shear_x,
  shear_y,
  translate_x,
  translate_y,
};

inline constexpr int image_operation_count = static_cast<int>(ImageOperation::translate_y) + 1;

struct ImageEdit {
  ImageOperation operation;
  double level;  ///< From -1 to 1. Operations that have no direction take its magnitude.
};

/// One edit for each image. They are all geometric, or all of one operation.
Tensor edit_images(const Tensor& images, const std::vector<ImageEdit>& edits, std::array<uint8_t, 3> fill);

}  // namespace tessera::detail
