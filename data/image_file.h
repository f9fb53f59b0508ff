#pragma once

#include <filesystem>
#include <optional>

#include "../autograd/tensor.h"

namespace tessera::data {

struct ReadImageOptions {
  /// Centre-crops the image to this aspect ratio, and resizes it to this size with bicubic interpolation.
  std::optional<Size2> size{};
};

/// Decodes a JPEG or PNG file, whatever its extension, to a u8 RGB image [3, H, W] on the CPU. EXIF orientation is
/// applied, and transparent pixels become white. Throws InputError for another format or a truncated file.
Tensor read_image(const std::filesystem::path& path, const ReadImageOptions& options = {});

/// Writes a u8 RGB image [3, H, W] as a PNG file. The file is replaced atomically.
void write_png(const Tensor& image, const std::filesystem::path& path);

}  // namespace tessera::data
