#include <cstdio>
// jpeglib.h needs FILE and size_t first.
#include <jerror.h>
#include <jpeglib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "core/errors/fail.h"
#include "data/codecs/image_codecs.h"

namespace tessera::detail {
namespace {

constexpr int exif_marker = JPEG_APP0 + 1;
constexpr std::string_view exif_prefix("Exif\0\0", 6);
constexpr unsigned largest_reduction = 8;

[[noreturn]] void throw_error(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  decoder->err->format_message(decoder, message.data());
  fail<InputError>("{} is a damaged or unsupported JPEG file: {}; save it again, or remove it",
                   *static_cast<const std::string*>(decoder->client_data), message.data());
}

/// Cameras write harmless oddities, but after these warnings libjpeg would make up the missing pixels.
void hear_warning(j_common_ptr decoder, int /*level*/) {
  const int code = decoder->err->msg_code;
  if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE) throw_error(decoder);
}

/// In a single Huffman-coded scan, missing pixels have warnings of their own, so the closing marker need not be there.
void hear_warning_in_single_scan(j_common_ptr decoder, int level) {
  if (decoder->err->msg_code != JWRN_JPEG_EOF) hear_warning(decoder, level);
}

std::string exif_of(const jpeg_decompress_struct& decoder) {
  for (const jpeg_marker_struct* marker = decoder.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view bytes(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (bytes.starts_with(exif_prefix)) return std::string(bytes.substr(exif_prefix.size()));
  }
  return {};
}

/// Files hold 255 minus each ink, as Photoshop writes them.
void inks_to_rgb(const std::vector<uint8_t>& inks, uint8_t* rgb) {
  for (size_t pixel = 0; pixel < inks.size(); pixel += 4) {
    for (size_t colour = 0; colour < 3; ++colour) *rgb++ = (inks[pixel + colour] * inks[pixel + 3] + 127) / 255;
  }
}

}  // namespace

DecodedImage decode_jpeg(std::string_view bytes, const std::string& label, std::optional<int64_t> least_side) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct decoder{};
  decoder.err = jpeg_std_error(&errors);
  errors.error_exit = throw_error;
  errors.emit_message = hear_warning;
  decoder.client_data = const_cast<std::string*>(&label);
  jpeg_create_decompress(&decoder);
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(&decoder, jpeg_destroy_decompress);

  jpeg_mem_src(&decoder, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_save_markers(&decoder, exif_marker, 0xFFFF);
  jpeg_read_header(&decoder, TRUE);
  check_image_size(label, decoder.image_height, decoder.image_width);
  if (jpeg_has_multiple_scans(&decoder) == FALSE && decoder.arith_code == FALSE)
    errors.emit_message = hear_warning_in_single_scan;
  const bool has_inks = decoder.num_components == 4;
  decoder.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  const int64_t side = std::min(decoder.image_height, decoder.image_width);
  while (least_side && decoder.scale_denom < largest_reduction && side / (2 * decoder.scale_denom) >= *least_side) {
    decoder.scale_denom *= 2;
  }

  jpeg_start_decompress(&decoder);
  const int64_t width = decoder.output_width;
  DecodedImage image{Array::empty({decoder.output_height, width, 3}, DType::u8, Device::cpu()), exif_of(decoder)};
  std::vector<uint8_t> inks(has_inks ? 4 * width : 0);
  while (decoder.output_scanline < decoder.output_height) {
    uint8_t* rgb = image.pixels.data<uint8_t>() + decoder.output_scanline * width * 3;
    uint8_t* row = has_inks ? inks.data() : rgb;
    jpeg_read_scanlines(&decoder, &row, 1);
    inks_to_rgb(inks, rgb);
  }
  return image;
}

}  // namespace tessera::detail
