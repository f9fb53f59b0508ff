#include "data/image_file.h"

#include <algorithm>

#include "autograd/engine/tensor_impl.h"
#include "core/errors/fail.h"
#include "core/io/atomic_file.h"
#include "core/io/file_kind.h"
#include "data/augmentation/images.h"
#include "data/codecs/image_codecs.h"
#include "data/codecs/input_file.h"

namespace tessera {
namespace detail {
namespace {

constexpr int64_t max_image_file_bytes = int64_t{1} << 30;
constexpr std::string_view jpeg_signature = "\xFF\xD8\xFF";
constexpr std::string_view png_signature = "\x89PNG";

/// From 1 to 8. Damaged EXIF data counts as none, as it does in viewers.
int exif_orientation(std::string_view tiff) {
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i) {
      value = (value << 8U) | static_cast<uint8_t>(tiff[tiff.starts_with("II") ? at + bytes - 1 - i : at + i]);
    }
    return value;
  };
  constexpr size_t orientation_tag = 0x112;
  constexpr size_t entry_bytes = 12;
  const size_t directory = number(4, 4);
  for (size_t entry = 0; entry < number(directory, 2); ++entry) {
    const size_t at = directory + 2 + entry * entry_bytes;
    const size_t value = number(at + 8, 2);
    if (number(at, 2) == orientation_tag && value >= 1 && value <= 8) return static_cast<int>(value);
  }
  return 1;
}

Tensor upright(Tensor image, int orientation) {
  if (orientation > 4) image = image.transpose(1, 2);
  const int turn = (orientation - 1) % 4;
  if (turn == 1 || turn == 2) image = image.flip(2);
  return turn >= 2 ? image.flip(1) : image;
}

Tensor fitted(const Tensor& image, Size2 size) {
  const int64_t height = std::clamp<int64_t>(image.size(2) * size.height / size.width, 1, image.size(1));
  const int64_t width = std::clamp<int64_t>(image.size(1) * size.width / size.height, 1, image.size(2));
  const Box centre{(image.size(1) - height) / 2, (image.size(2) - width) / 2, {height, width}};
  const Array part = inside(array_of(image.unsqueeze(0)), centre);
  return wrap(centre.size == size ? part : resized("read_image", part, size, data::InterpolationMode::bicubic))[0];
}

DecodedImage decode(const std::filesystem::path& path, std::optional<int64_t> least_side) {
  const InputFile file = open_file(path);
  std::string bytes = read_start(file, file_kind_bytes);
  const bool is_jpeg = bytes.starts_with(jpeg_signature);
  if (!is_jpeg && !bytes.starts_with(png_signature)) {
    const std::string known = describe(file_kind(bytes), "unpack it first");
    fail<InputError>(
        "{} is {}", file.label,
        known.empty() ? text("neither JPEG nor PNG, in its {} bytes; convert it, or remove it", file.bytes) : known);
  }
  if (file.bytes > max_image_file_bytes) {
    fail<InputError>("{} has {} bytes, and an image file may have {}", file.label, file.bytes, max_image_file_bytes);
  }
  const size_t seen = bytes.size();
  bytes.resize(file.bytes);
  file.read(bytes.data() + seen, bytes.size() - seen);
  return is_jpeg ? decode_jpeg(bytes, file.label, least_side) : decode_png(bytes, file.label);
}

}  // namespace

bool is_jpeg_or_png(const std::filesystem::path& path) try {
  const std::string start = read_start(open_file(path), png_signature.size());
  return start.starts_with(jpeg_signature) || start.starts_with(png_signature);
} catch (const InputError&) {
  return false;
}

void check_image_size(const std::string& label, int64_t height, int64_t width) {
  if (height * width <= max_image_pixels) return;
  fail<InputError>("{} is {} by {} pixels, and an image may have {} in all; scale it down", label, width, height,
                   max_image_pixels);
}

}  // namespace detail

namespace data {

using namespace detail;

Tensor read_image(const std::filesystem::path& path, const ReadImageOptions& options) {
  std::optional<int64_t> least_side;
  if (options.size) {
    check_sides("read_image", "size", *options.size, 1);
    // Leaving twice the pixels for the bicubic filter hides the artefacts of libjpeg's coarser filter.
    least_side = 2 * std::max(options.size->height, options.size->width);
  }
  const DecodedImage decoded = decode(path, least_side);
  const Tensor image = upright(wrap(decoded.pixels).permute({2, 0, 1}), exif_orientation(decoded.exif));
  return (options.size ? fitted(image, *options.size) : image).contiguous();
}

void write_png(const Tensor& image, const std::filesystem::path& path) {
  const Array& pixels = array_of(image, "write_png");
  if (pixels.dtype() != DType::u8 || pixels.rank() != 3 || pixels.size(0) != 3 || pixels.numel() == 0) {
    fail("write_png: the image is {} {}; it must be u8 [3, H, W], and not empty", pixels.dtype(), pixels.shape());
  }
  write_file_atomically(path, encode_png(pixels));
}

}  // namespace data
}  // namespace tessera
