#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "core/array/array.h"
#include "core/array/loop_plan.h"
#include "core/ops/random.h"
#include "core/portable/element_types.h"
#include "core/portable/normal_quantile.h"
#include "core/portable/philox.h"

namespace tessera::detail {

/// Turns random bits into the values of op::Random. Global index i owns word i % 4 of Philox block i / 4. Real values
/// are computed in double, so that every floating dtype holds a rounding of the same number.
class Sampler {
 public:
  using Distribution = op::Random::Distribution;
  static constexpr int words_per_block = 4;

  /// Takes the key from op::FillRandom's `place`, and returns the first index.
  TESSERA_HOST_DEVICE int64_t move_to(const int64_t* place) {
    key_ = {static_cast<uint64_t>(place[0]), static_cast<uint64_t>(place[1])};
    return place[2];
  }

  Sampler(const op::Random& random, DType dtype) : key_(random.key), mean_(random.mean), stddev_(random.stddev) {
    const auto low = random.low.to<double>();
    const auto high = random.high.to<double>();
    switch (random.distribution) {
      case Distribution::uniform:
        start_ = low;
        width_ = high - low;
        highest_ = std::max(low, value_below(high, dtype));
        break;
      case Distribution::normal:
        break;
      case Distribution::truncated_normal:
        truncate(low, high);
        break;
      case Distribution::integers:
        first_integer_ = static_cast<uint64_t>(random.low.to<int64_t>());
        count_ = static_cast<uint64_t>(random.high.to<int64_t>()) - first_integer_;
        break;
      case Distribution::bernoulli:
        count_ = static_cast<uint64_t>(random.probability * 0x1p32);
        highest_ = high;
        break;
    }
  }

  TESSERA_HOST_DEVICE PhiloxWords words(int64_t block) const { return philox(key_, static_cast<uint64_t>(block)); }

  /// 32 more bits per index, from the half of the sequence that no index reaches. Wide integer ranges need them.
  TESSERA_HOST_DEVICE PhiloxWords extra_words(int64_t block) const {
    return philox(key_, static_cast<uint64_t>(block) | (uint64_t{1} << 63U));
  }

  TESSERA_HOST_DEVICE double uniform(uint32_t word) const {
    const double value = spread(word);
    return value < highest_ ? value : highest_;
  }

  /// Truncated or not: inverting the distribution function costs the same however narrow the interval is.
  TESSERA_HOST_DEVICE double normal(uint32_t word) const { return scaled(normal_quantile(probability(word))); }

  // The steps of `normal` before and after the quantile.
  TESSERA_HOST_DEVICE double probability(uint32_t word) const {
    const double p = spread(word);
    return p < 0x1p-1022 ? 0x1p-1022 : p < 1 ? p : 1 - 0x1p-53;
  }
  TESSERA_HOST_DEVICE double scaled(double quantile) const {
    const double value = mean_ + stddev_ * quantile;
    return value < lowest_ ? lowest_ : value > highest_ ? highest_ : value;
  }

  TESSERA_HOST_DEVICE int64_t integer(uint32_t word, uint32_t extra_word) const {
    const uint64_t bits = (uint64_t{word} << 32U) | extra_word;
    return static_cast<int64_t>(first_integer_ + static_cast<uint64_t>((__uint128_t{bits} * count_) >> 64U));
  }

  TESSERA_HOST_DEVICE bool succeeds(uint32_t word) const { return word < count_; }
  TESSERA_HOST_DEVICE double success_value() const { return highest_; }

 private:
  TESSERA_HOST_DEVICE double spread(uint32_t word) const { return start_ + width_ * ((word + 0.5) * 0x1p-32); }

  /// The neighbour, in a floating dtype, below what `value` rounds to.
  static double value_below(double value, DType dtype) {
    with_floating_element(is_floating_point(dtype) ? dtype : DType::f64, [&]<class T>() {
      T rounded = convert<T>(value);
      if constexpr (std::is_class_v<T>) {
        constexpr int sign = 1 << (8 * sizeof(T) - 1);
        const int magnitude = rounded.bits & (sign - 1);
        const bool positive = magnitude != 0 && magnitude == rounded.bits;
        rounded.bits = static_cast<decltype(T::bits)>(positive ? magnitude - 1 : sign + magnitude + 1);
      } else {
        rounded = std::nextafter(rounded, -std::numeric_limits<T>::infinity());
      }
      value = convert<double>(rounded);
    });
    return value;
  }

  void truncate(double low, double high) {
    lowest_ = low;
    highest_ = high;
    // Probabilities are precise near 0 but not near 1, so an interval in the upper tail is mirrored.
    if (low > mean_) stddev_ = -stddev_;
    if (stddev_ == 0) return;
    const auto below = [&](double x) { return 0.5 * std::erfc((mean_ - x) / (stddev_ * std::numbers::sqrt2)); };
    start_ = below(low);
    width_ = below(high) - start_;
  }

  PhiloxKey key_;
  double mean_;
  double stddev_;
  double start_ = 0;
  double width_ = 1;
  double lowest_ = -std::numeric_limits<double>::infinity();
  double highest_ = std::numeric_limits<double>::infinity();
  uint64_t first_integer_ = 0;
  uint64_t count_ = 0;  ///< Of integers in the range, or of words that are a success.
};

/// Loops over the output's elements (array 0) and their global indices less `first_index` (array 1).
inline LoopPlan plan_sampling(const op::Random& random, const Array& out) {
  return plan_loops(std::array{out, out.as_strided(out.shape(), random.index_strides, 0)});
}

}  // namespace tessera::detail
