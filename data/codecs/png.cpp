#include <png.h>

#include <cstring>

#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "data/codecs/image_codecs.h"

namespace tessera::detail {
namespace {

/// What libpng's callbacks share.
struct Progress {
  const std::string& label;
  std::string_view rest;
  bool has_bad_crc = false;
  bool has_bad_stream = false;  ///< zlib's own checksum, or its length, is wrong.
  int64_t rows = 0;             ///< Decoded so far, in all passes.
};

Progress& progress_of(png_structp decoder) { return *static_cast<Progress*>(png_get_error_ptr(decoder)); }

[[noreturn]] void throw_error(png_structp decoder, png_const_charp message) {
  fail<InputError>("{} is a damaged PNG file: {}; save it again, or remove it", progress_of(decoder).label, message);
}

void hear_warning(png_structp decoder, png_const_charp message) {
  const std::string_view warning = message;
  if (!warning.starts_with("IDAT")) return;
  (warning.ends_with("CRC error") ? progress_of(decoder).has_bad_crc : progress_of(decoder).has_bad_stream) = true;
}

void read_bytes(png_structp decoder, png_bytep out, size_t count) {
  Progress& progress = progress_of(decoder);
  if (count > progress.rest.size()) png_error(decoder, "it ends too soon");
  std::memcpy(out, progress.rest.data(), count);
  progress.rest.remove_prefix(count);
}

void count_row(png_structp decoder, png_row_infop /*row*/, png_bytep /*pixels*/) { ++progress_of(decoder).rows; }

int64_t stored_rows(int64_t height, int64_t width, int passes) {
  if (passes == 1) return height;
  int64_t rows = 0;
  for (int pass = 0; pass < passes; ++pass) rows += PNG_PASS_COLS(width, pass) > 0 ? PNG_PASS_ROWS(height, pass) : 0;
  return rows;
}

struct Decoder {
  explicit Decoder(Progress& progress)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, &progress, throw_error, hear_warning)),
        info(png_create_info_struct(png)) {
    if (info == nullptr) fail("cannot start libpng for {}", progress.label);
  }
  ~Decoder() { png_destroy_read_struct(&png, &info, nullptr); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  png_structp png;
  png_infop info;
};

Array on_white(const Array& rgba) {
  Array rgb = Array::empty({rgba.size(0), rgba.size(1), 3}, DType::u8, Device::cpu());
  const uint8_t* pixel = rgba.data<uint8_t>();
  for (uint8_t *out = rgb.data<uint8_t>(), *end = out + rgb.numel(); out != end; pixel += 4) {
    for (int colour = 0; colour < 3; ++colour) *out++ = 255 - ((255 - pixel[colour]) * pixel[3] + 127) / 255;
  }
  return rgb;
}

}  // namespace

DecodedImage decode_png(std::string_view bytes, const std::string& label) {
  Progress progress{label, bytes};
  const Decoder decoder(progress);
  png_structp png = decoder.png;
  png_infop info = decoder.info;
  png_set_read_fn(png, nullptr, read_bytes);
  // libpng reads ahead, and would meet the end of a cut file before it had decoded what is there.
  if (bytes.rfind("IEND") == std::string_view::npos) png_set_compression_buffer_size(png, 1);
  png_read_info(png, info);
  const int64_t height = png_get_image_height(png, info);
  const int64_t width = png_get_image_width(png, info);
  check_image_size(label, height, width);
  png_set_crc_action(png, PNG_CRC_WARN_USE, PNG_CRC_NO_CHANGE);
  png_set_read_user_transform_fn(png, count_row);
  png_set_expand(png);
  png_set_scale_16(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  const int64_t channels = png_get_channels(png, info);
  const Array pixels = Array::empty({height, width, channels}, DType::u8, Device::cpu());
  // As in Pillow, a file is good once it has given every pixel, whatever follows them.
  bool is_stream_checked = false;
  try {
    for (int64_t row = 0; row < passes * height; ++row) {
      png_read_row(png, pixels.data<uint8_t>() + row % height * width * channels, nullptr);
    }
    is_stream_checked = !progress.has_bad_stream;
    png_read_end(png, info);
  } catch (const InputError&) {
    if (progress.rows < stored_rows(height, width, passes)) throw;
  }
  // At least one of the two checksums must confirm the pixels.
  if (progress.has_bad_crc && !is_stream_checked) throw_error(png, "its checksums are wrong");
  png_uint_32 exif_bytes = 0;
  png_bytep exif = nullptr;
  png_get_eXIf_1(png, info, &exif_bytes, &exif);
  return {channels == 4 ? on_white(pixels) : pixels, std::string(exif, exif + exif_bytes)};
}

std::string encode_png(const Array& image) {
  const Array pixels = contiguous(to_device(image, Device::cpu()).permute({1, 2, 0}));
  png_image header{};
  header.version = PNG_IMAGE_VERSION;
  header.height = pixels.size(0);
  header.width = pixels.size(1);
  header.format = PNG_FORMAT_RGB;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(header);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&header, bytes.data(), &size, 0, pixels.data(), 0, nullptr) == 0) {
    fail("write_png: {}", header.message);
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace tessera::detail
