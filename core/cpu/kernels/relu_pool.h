#pragma once

#include "core/cpu/simd_wide.h"
#include "core/graph/fusions/relu_pool.h"

// The parts of op::ReluPool and its gradient, which the convolutions that contain them share.
namespace tessera::detail::cpu {

template <class T>
struct PooledLanes {
  Vector<T> maxima;
  Vector<T> winners;
};

/// `corner(place)` gives the values at a place of the window.
template <class T, class Corner>
[[gnu::always_inline]] inline PooledLanes<T> relu_pool_lanes(const Corner& corner) {
  const Vector<T> first = corner(0);
  Vector<T> maxima = first < 0 ? Vector<T>{} : first;
  Vector<T> winners{};
#pragma GCC unroll 3
  for (int place = 1; place < 4; ++place) {
    // The maxima are never negative, so ReLU would change no value that wins. The first NaN wins for good.
    const Vector<T> values = corner(place);
    const auto wins = ~((values <= maxima) | is_nan(maxima));
    maxima = wins ? values : maxima;
    winners = wins ? splat(static_cast<T>(place)) : winners;
  }
  return {maxima, maxima <= 0 ? splat(static_cast<T>(op::no_winner)) : winners};
}

/// Writes one row of the input's gradient. Rows are counted through all the images.
template <class S>
void unpool_row(S* out, const S* dy, const S* winners, int64_t row, int64_t windows, int64_t channels) {
  using T = Wide<S>;
  const auto left = static_cast<T>(row % 2 * 2);
  const int64_t first = row / 2 * windows * channels;
  for (int64_t i = first; i < first + windows * channels; i += channels, out += 2 * channels) {
    for_each_vector<T>(channels, [=](int64_t c, auto width) {
      const Vector<T> grads = load_wide(dy + i + c, width);
      const Vector<T> places = load_wide(winners + i + c, width);
      store_exact(out + c, places == left ? grads : Vector<T>{}, width);
      store_exact(out + channels + c, places == left + 1 ? grads : Vector<T>{}, width);
    });
  }
}

}  // namespace tessera::detail::cpu
