#pragma once

#include <filesystem>
#include <optional>

#include "../autograd/tensor.h"

namespace tessera::data {

struct ReadImageOptions {
  /// Takes the largest central part that has these proportions, and scales it to this size, bicubically.
  std::optional<Size2> size{};
};

/// A JPEG or PNG file, whatever its extension, as a u8 RGB image [3, H, W] on the CPU. It is turned as its EXIF data
/// says, and what is transparent becomes white. Throws InputError for any other file, or one that is truncated.
Tensor read_image(const std::filesystem::path& path, const ReadImageOptions& options = {});

/// Writes a u8 RGB image [3, H, W]. The file is replaced atomically.
void write_png(const Tensor& image, const std::filesystem::path& path);

}  // namespace tessera::data
