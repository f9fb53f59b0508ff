#pragma once

#include <cstdint>

#include "core/portable/philox.h"

namespace tessera::detail {

/// The independent random streams that are derived from one seed.
enum class DataStream : uint8_t { order = 1, sample, collate, transform, generated, shapes, mix };

inline uint64_t data_stream(DataStream use, int64_t position) {
  return fold_in(static_cast<uint64_t>(use), static_cast<uint64_t>(position));
}

inline uint64_t random_bits(PhiloxKey key, int64_t position) {
  const PhiloxWords bits = philox(key, static_cast<uint64_t>(position));
  return (uint64_t{bits.word[1]} << 32U) | bits.word[0];
}

/// In [0, 1).
inline double random_fraction(PhiloxKey key, int64_t position) {
  return static_cast<double>(random_bits(key, position) >> 11U) * 0x1p-53;
}

}  // namespace tessera::detail
