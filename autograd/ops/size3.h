#pragma once

#include <cstdint>

namespace tessera::nn {

/// A depth, a height and a width: `3` or `{1, 3, 3}`.
struct Size3 {
  int64_t depth;
  int64_t height;
  int64_t width;

  constexpr Size3(int64_t all = 0) : depth(all), height(all), width(all) {}
  constexpr Size3(int64_t planes, int64_t rows, int64_t columns) : depth(planes), height(rows), width(columns) {}
  friend bool operator==(const Size3&, const Size3&) = default;
};

}  // namespace tessera::nn
