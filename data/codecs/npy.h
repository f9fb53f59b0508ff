#pragma once

#include <cstdint>
#include <string>

#include "core/array/array.h"
#include "data/codecs/input_file.h"

// Versions 1 to 3 of the format that `numpy.lib.format` describes.
namespace tessera::detail {

/// NumPy's own limit.
constexpr int64_t max_npy_header_bytes = 10'000;

/// The array is on the CPU, and keeps the file's order in memory. Nothing is allocated until the header is known to
/// agree with `file.bytes`. Throws InputError.
Array read_npy(const InputFile& file);

/// The bytes that come before row-major values.
std::string npy_header(const Shape& shape, DType dtype);

}  // namespace tessera::detail
