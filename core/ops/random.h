#pragma once

#include <cstdint>
#include <string>

#include "core/ops/operation.h"
#include "core/portable/philox.h"
#include "core/scalar.h"

namespace tessera::detail::op {

/// Random values by position. The element at (i0, i1, ...) gets the value for the global index `first_index` +
/// sum(i * index_strides), so a shard can be filled alone. That value depends only on the key, the distribution and the
/// index. Floating dtypes differ by rounding alone, and a rounded uniform value stays below `high`.
struct Random {
  enum class Distribution : uint8_t {
    uniform,           ///< In [low, high).
    normal,            ///< With `mean` and `stddev`.
    truncated_normal,  ///< The same, conditioned on [low, high].
    integers,          ///< In [low, high), both integers.
    bernoulli,         ///< `high` with `probability`, else 0.
  };

  Distribution distribution = Distribution::uniform;
  Scalar low = 0.0;
  Scalar high = 1.0;
  double mean = 0;
  double stddev = 1;
  double probability = 0.5;
  PhiloxKey key{};
  int64_t first_index = 0;
  Shape index_strides{};

  TESSERA_FIELDS(distribution, low, high, mean, stddev, probability, key, first_index, index_strides)
};

struct FillRandom {
  Random random;
  /// Optional, dense i64 [3]. It replaces the key's seed and stream and `first_index`, so that a replay draws afresh.
  In place;
  Out out;  ///< Row-major, of any dtype.

  TESSERA_OPERATION(FillRandom, random, place, out)
  static double flops() { return 0; }
  static std::string label() { return "Random"; }
};

}  // namespace tessera::detail::op
