#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/shape.h"

// The JSON header of a safetensors file. Errors are InputErrors that start with the caller's `where`.
namespace tessera::detail {

constexpr uint64_t max_safetensors_header_bytes = 100'000'000;

/// Text from a file, made fit for a message: quoted, short, and with no control characters.
std::string shown(const std::string& name);

/// An element type of the format. Those that Tessera lacks are narrower than the `dtype` they are read as.
struct StoredType {
  std::string_view name;
  DType dtype = DType::f32;
  size_t bytes = 0;
  bool is_signed = false;
  float (*decode)(uint8_t) = nullptr;  ///< For an 8-bit floating type.
};

StoredType stored_type(DType dtype);

struct SafetensorsEntry {
  std::string name;
  Shape shape;
  StoredType type;
  uint64_t offset = 0;  ///< In bytes, from the end of the header.

  uint64_t stored_bytes() const { return static_cast<uint64_t>(shape.numel()) * type.bytes; }
};

struct SafetensorsHeader {
  std::vector<SafetensorsEntry> entries;  ///< In the header's order, which need not be that of the data.
  std::map<std::string, std::string> metadata;
};

/// Checks everything, including that the tensors cover the `data_bytes` after the header with no hole or overlap.
SafetensorsHeader parse_safetensors_header(std::string_view where, std::string_view json, uint64_t data_bytes);

/// Padded with spaces, so that the data starts at a multiple of 8 bytes.
std::string format_safetensors_header(std::string_view where, const SafetensorsHeader& header);

}  // namespace tessera::detail
