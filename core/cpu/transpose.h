#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "core/cpu/simd_wide.h"

// Shuffles that stay inside a vector's 16-byte groups are the fast ones. So the groups are loaded or stored separately,
// and only the small squares inside them are transposed in registers.
namespace tessera::detail::cpu {

template <class T>
inline constexpr int group_lanes = 16 / sizeof(T);

/// Adjacent columns of a matrix that has a row for each lane.
template <class T>
struct Columns {
  Vector<T> vectors[group_lanes<T>];
};

/// Within each group, alternates the lanes of `a` and `b` from lane `First` on.
template <class T, int First, int... Lane>
[[gnu::always_inline]] inline Vector<T> interleave_in_groups(Vector<T> a, Vector<T> b,
                                                             std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int group = group_lanes<T>;
  constexpr int all = lanes<T>;
  return __builtin_shufflevector(a, b, (Lane / group * group + First + Lane % group / 2 + Lane % 2 * all)...);
}

/// Interleaving the two halves of a square log2(side) times transposes it.
template <class T>
[[gnu::always_inline]] inline Columns<T> transpose_groups(Columns<T> lines) {
  constexpr int half = group_lanes<T> / 2;
  constexpr std::make_integer_sequence<int, lanes<T>> indices;
#pragma GCC unroll 2
  for (int round = 0; round < half; ++round) {
    Columns<T> mixed;
#pragma GCC unroll 2
    for (int i = 0; i < half; ++i) {
      mixed.vectors[2 * i] = interleave_in_groups<T, 0>(lines.vectors[i], lines.vectors[i + half], indices);
      mixed.vectors[2 * i + 1] = interleave_in_groups<T, half>(lines.vectors[i], lines.vectors[i + half], indices);
    }
    lines = mixed;
  }
  return lines;
}

/// The offset of each lane's row.
template <class T>
using LaneRows = std::array<int64_t, lanes<T>>;

/// Rows from `first` on, `stride` apart. Lanes past the matrix's `rows` repeat its last one.
template <class T>
LaneRows<T> lane_rows(int64_t first, int64_t rows, int64_t stride) {
  LaneRows<T> offsets;
  for (int lane = 0; lane < lanes<T>; ++lane) offsets[lane] = std::min(first + lane, rows - 1) * stride;
  return offsets;
}

/// Fills each group from the row of its lane number `lane`.
template <class T, class S>
[[gnu::always_inline]] inline Vector<T> load_group_bits(const S* source, const LaneRows<T>& rows, int lane) {
  const auto row = [&](int group) { return source + rows[group * group_lanes<T> + lane]; };
#if defined(__AVX__)
  const auto pair = [&](int first) {
    return _mm256_loadu2_m128(reinterpret_cast<const float*>(row(first + 1)),
                              reinterpret_cast<const float*>(row(first)));
  };
#endif
#if defined(__AVX512F__)
  return Vector<T>(__builtin_shufflevector(pair(0), pair(2), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
#elif defined(__AVX__)
  return Vector<T>(pair(0));
#else
  return load(reinterpret_cast<const T*>(row(0)));
#endif
}

/// As `load_group_bits`, but it widens 16-bit values.
template <class S, class T = Wide<S>>
[[gnu::always_inline]] inline Vector<T> load_groups(const S* source, const LaneRows<T>& rows, int lane) {
  if constexpr (is_narrow<S>) {
    using Groups [[gnu::vector_size(vector_bytes / 2)]] = uint64_t;
    Groups groups{};
#pragma GCC unroll 4
    for (int group = 0; group < vector_bytes / 16; ++group) {
      uint64_t bits = 0;
      std::memcpy(&bits, source + rows[group * group_lanes<T> + lane], sizeof(bits));
      groups[group] = bits;
    }
    return widen_lanes<S>(NarrowLanes(groups));
  } else {
    return load_group_bits<T>(source, rows, lane);
  }
}

template <class S, class T = Wide<S>>
[[gnu::always_inline]] inline Columns<T> load_columns(const S* source, const LaneRows<T>& rows) {
  Columns<T> lines;
#pragma GCC unroll 4
  for (int lane = 0; lane < group_lanes<T>; ++lane) lines.vectors[lane] = load_groups(source, rows, lane);
  return transpose_groups(lines);
}

/// As `load_columns`, taking the bytes of each row for values of T.
template <class T, class S>
[[gnu::always_inline]] inline Columns<T> load_bit_columns(const S* source, const LaneRows<T>& rows) {
  Columns<T> lines;
#pragma GCC unroll 4
  for (int lane = 0; lane < group_lanes<T>; ++lane) lines.vectors[lane] = load_group_bits<T>(source, rows, lane);
  return transpose_groups(lines);
}

/// Stores the rows of the first `count` lanes.
template <class T>
[[gnu::always_inline]] inline void store_columns(T* out, const LaneRows<T>& rows, const Columns<T>& columns,
                                                 int64_t count) {
  const Columns<T> lines = transpose_groups(columns);
#pragma GCC unroll 16
  for (int lane = 0; lane < lanes<T>; ++lane) {
    const auto* line = reinterpret_cast<const char*>(&lines.vectors[lane % group_lanes<T>]);
    if (lane < count) std::memcpy(out + rows[lane], line + lane / group_lanes<T> * 16, 16);
  }
}

/// out[j][i] = source[i][j] for a source of `rows` by `columns`. It widens 16-bit values, and keeps every bit of the
/// others. The strides are those between rows.
template <class S>
void transpose(Wide<S>* out, int64_t out_stride, const S* source, int64_t source_stride, int64_t rows, int64_t columns);

}  // namespace tessera::detail::cpu
