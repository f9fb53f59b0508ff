#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/array/array.h"

namespace tessera::detail {

constexpr int64_t max_image_pixels = int64_t{1} << 27;

struct DecodedImage {
  Array pixels;      ///< u8 [H, W, 3], as stored.
  std::string exif;  ///< From its TIFF header on; empty if there is none.
};

/// Judged by the file's first bytes. False if it cannot be read.
bool is_jpeg_or_png(const std::filesystem::path& path);

/// Throws InputError for a size past the limit. `label` names the file.
void check_image_size(const std::string& label, int64_t height, int64_t width);

/// With `least_side`, a large image may be reduced while it is decoded, to no less than that on its shorter side.
DecodedImage decode_jpeg(std::string_view bytes, const std::string& label, std::optional<int64_t> least_side);
DecodedImage decode_png(std::string_view bytes, const std::string& label);

/// `image` is u8 [3, H, W].
std::string encode_png(const Array& image);

}  // namespace tessera::detail
