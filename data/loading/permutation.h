#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "data/loading/random_streams.h"

namespace tessera::detail {

/// A random order of [0, size) that is computed one position at a time, so nothing is stored, shuffled or replayed.
/// A Feistel network permutes the next power of four, and is applied again until the result is in range.
class Permutation {
 public:
  Permutation(int64_t size, PhiloxKey key)
      : size_(size), half_bits_(std::max<unsigned>(min_half_bits, (std::bit_width(size_ - 1) + 1) / 2)) {
    for (size_t round = 0; round < round_keys_.size(); ++round) round_keys_[round] = random_bits(key, round);
  }

  int64_t operator[](int64_t position) const {
    uint64_t value = encrypt(position);
    while (value >= size_) value = encrypt(value);
    return static_cast<int64_t>(value);
  }

 private:
  /// Narrower networks favour some orders.
  static constexpr unsigned min_half_bits = 4;

  /// SplitMix64's finaliser.
  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
  }

  uint64_t encrypt(uint64_t value) const {
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    for (const uint64_t key : round_keys_) {
      const uint64_t low = value & mask;
      value = (low << half_bits_) | ((value >> half_bits_) ^ (mix(low + key) & mask));
    }
    return value;
  }

  uint64_t size_;
  unsigned half_bits_;
  std::array<uint64_t, 8> round_keys_{};
};

}  // namespace tessera::detail
