#include <png.h>

#include <cstring>

#include "core/array_ops.h"
#include "core/fail.h"
#include "data/image_codecs.h"

namespace tessera::detail {
namespace {

[[noreturn]] void throw_error(png_structp decoder, png_const_charp message) {
  fail<InputError>("{} is a damaged PNG file: {}; save it again, or remove it",
                   *static_cast<const std::string*>(png_get_error_ptr(decoder)), message);
}

void ignore_warning(png_structp /*decoder*/, png_const_charp /*message*/) {}

void read_bytes(png_structp decoder, png_bytep out, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(decoder));
  if (count > rest.size()) png_error(decoder, "it ends too soon");
  std::memcpy(out, rest.data(), count);
  rest.remove_prefix(count);
}

struct Decoder {
  explicit Decoder(const std::string& label)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, const_cast<std::string*>(&label), throw_error,
                                   ignore_warning)),
        info(png_create_info_struct(png)) {
    if (info == nullptr) fail("cannot start libpng for {}", label);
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
  const Decoder decoder(label);
  png_structp png = decoder.png;
  png_infop info = decoder.info;
  png_set_read_fn(png, &bytes, read_bytes);
  png_read_info(png, info);
  const int64_t height = png_get_image_height(png, info);
  const int64_t width = png_get_image_width(png, info);
  check_image_size(label, height, width);
  png_set_expand(png);
  png_set_scale_16(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  const int64_t channels = png_get_channels(png, info);
  const Array pixels = Array::empty({height, width, channels}, DType::u8, Device::cpu());
  for (int64_t row = 0; row < passes * height; ++row) {
    png_read_row(png, pixels.data<uint8_t>() + row % height * width * channels, nullptr);
  }
  png_read_end(png, info);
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
