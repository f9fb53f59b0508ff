#include "core/cpu/baseline/product_grid.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/cpu/kernels/tile.h"

namespace tessera::detail::cpu {
namespace {

/// The time that the largest patch takes for each term, in multiply-adds.
int64_t cost_of(const Grid& grid) {
  constexpr int64_t per_element_read = 8;
  constexpr int64_t usual_block_columns = 256;
  const int64_t rows = ceil_div(ceil_div(grid.m, grid.row_unit), grid.down) * grid.row_unit;
  const int64_t columns = ceil_div(ceil_div(grid.n, grid.column_unit), grid.across) * grid.column_unit;
  return rows * columns + per_element_read * (columns + rows * ceil_div(columns, usual_block_columns));
}

}  // namespace

Grid Grid::divided(int64_t parts) const {
  Grid best = *this;
  for (Grid grid = best; grid.across <= std::min(parts, ceil_div(n, column_unit)); ++grid.across) {
    grid.down = std::min(parts / grid.across, ceil_div(m, row_unit));
    // Rows win a near tie. Most other kernels divide by rows, so the output then stays in the same core's cache.
    if (cost_of(grid) * 102 < cost_of(best) * 100) best = grid;
  }
  return best;
}

Patch Grid::patch(int64_t index, std::span<const double> speeds) const {
  // Where patch `at` starts, if the patches from `begin` to `end` share the length.
  const auto cut = [&](int64_t length, int64_t unit, int64_t begin, int64_t at, int64_t end) {
    const int64_t units = ceil_div(length, unit);
    if (speeds.empty()) return std::min(length, units * (at - begin) / (end - begin) * unit);
    const auto sum_to = [&](int64_t last) { return std::accumulate(&speeds[begin], speeds.data() + last, 0.0); };
    return std::min<int64_t>(length, std::llround(sum_to(at) / sum_to(end) * static_cast<double>(units)) * unit);
  };
  const int64_t band = index / across * across;
  const int64_t top = cut(m, row_unit, 0, band, size());
  const int64_t left = cut(n, column_unit, band, index, band + across);
  return {top, cut(m, row_unit, 0, band + across, size()) - top, left,
          cut(n, column_unit, band, index + 1, band + across) - left};
}

int64_t Grid::work_of(const Patch& patch) const {
  return ceil_div(patch.rows, row_unit) * row_unit * ceil_div(patch.columns, column_unit) * column_unit;
}

bool Grid::gains_from(std::span<const double> speeds) const {
  const auto time_with = [&](std::span<const double> shares) {
    double longest = 0;
    for (int64_t i = 0; i < size(); ++i)
      longest = std::max(longest, static_cast<double>(work_of(patch(i, shares))) / speeds[i]);
    return longest;
  };
  return time_with(speeds) < time_with({});
}

ThreadSpeeds& ThreadSpeeds::of_team() {
  thread_local ThreadSpeeds speeds;
  return speeds;
}

std::span<const double> ThreadSpeeds::first(int64_t threads) {
  if (std::ssize(speeds_) < threads) speeds_.resize(threads, 1);
  return std::span(speeds_).first(threads);
}

void ThreadSpeeds::record(std::span<const double> rates) {
  first(std::ssize(rates));
  const auto working = static_cast<double>(std::ranges::count_if(rates, [](double rate) { return rate > 0; }));
  const double mean = std::accumulate(rates.begin(), rates.end(), 0.0) / working;
  for (size_t i = 0; i < rates.size(); ++i) {
    // The limits keep one interruption from counting for much, and an idle thread drifts back into use.
    const double speed = rates[i] > 0 ? std::clamp(rates[i] / mean, 0.5, 1.5) : 1;
    speeds_[i] += (speed - speeds_[i]) / 8;
  }
}

}  // namespace tessera::detail::cpu
