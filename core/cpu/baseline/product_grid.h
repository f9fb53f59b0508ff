#pragma once

#include <span>
#include <vector>

#include "core/cpu/gemm/gemm.h"

namespace tessera::detail::cpu {

/// How the output of a product is divided between threads, at the edges of tiles.
struct Grid {
  int64_t m;
  int64_t n;
  int64_t row_unit;
  int64_t column_unit;
  int64_t down = 1;
  int64_t across = 1;

  /// The fastest grid for the same output, of at most `parts` patches.
  Grid divided(int64_t parts) const;
  int64_t size() const { return down * across; }
  /// With `speeds`, one for each patch, the areas are in proportion to them. A patch may then be empty.
  Patch patch(int64_t index, std::span<const double> speeds = {}) const;
  /// The area of a patch's tiles, which are computed whole.
  int64_t work_of(const Patch& patch) const;
  /// Whether patches in proportion to the speeds would finish before equal ones. With few tiles each, they may not.
  bool gains_from(std::span<const double> speeds) const;
};

/// How fast each thread has lately multiplied, around 1. Cores differ in kind, and a core slows down while its other
/// hardware thread is busy, so equal patches would leave some threads waiting. No result depends on the patches.
class ThreadSpeeds {
 public:
  /// Those of the calling thread's team.
  static ThreadSpeeds& of_team();

  std::span<const double> first(int64_t threads);
  /// Takes the rates of the first threads in any unit, or 0 for one that had no work.
  void record(std::span<const double> rates);

 private:
  std::vector<double> speeds_;
};

}  // namespace tessera::detail::cpu
