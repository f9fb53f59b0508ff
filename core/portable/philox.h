#pragma once

#include <cstdint>

#include "core/portable/host_device.h"

namespace tessera::detail {

/// Names one of 2^128 independent random sequences.
struct PhiloxKey {
  uint64_t seed = 0;
  uint64_t stream = 0;
};

struct PhiloxWords {
  uint32_t word[4];
};

/// Philox4x32-10 (Salmon et al., 2011): the 128 random bits at `position` in a sequence.
TESSERA_HOST_DEVICE PhiloxWords philox(PhiloxKey key, uint64_t position) {
  auto c0 = static_cast<uint32_t>(position);
  auto c1 = static_cast<uint32_t>(position >> 32U);
  auto c2 = static_cast<uint32_t>(key.stream);
  auto c3 = static_cast<uint32_t>(key.stream >> 32U);
  auto k0 = static_cast<uint32_t>(key.seed);
  auto k1 = static_cast<uint32_t>(key.seed >> 32U);
  for (int round = 0; round < 10; ++round) {
    const uint64_t low = uint64_t{0xD2511F53U} * c0;
    const uint64_t high = uint64_t{0xCD9E8D57U} * c2;
    c0 = static_cast<uint32_t>(high >> 32U) ^ c1 ^ k0;
    c1 = static_cast<uint32_t>(high);
    c2 = static_cast<uint32_t>(low >> 32U) ^ c3 ^ k1;
    c3 = static_cast<uint32_t>(low);
    k0 += 0x9E3779B9U;
    k1 += 0xBB67AE85U;
  }
  return {{c0, c1, c2, c3}};
}

/// Folds `value` into a stream number, so that a stream can be named by a tuple.
TESSERA_HOST_DEVICE uint64_t fold_in(uint64_t stream, uint64_t value) {
  const PhiloxWords bits = philox({.seed = value, .stream = stream}, ~uint64_t{0});
  return (uint64_t{bits.word[1]} << 32U) | bits.word[0];
}

}  // namespace tessera::detail
