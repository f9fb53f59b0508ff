#pragma once

#include <cmath>
#include <numbers>

#include "data/transforms.h"

namespace tessera::detail {

/// The random numbers of one position in the batch, in sequence.
class DrawSequence {
 public:
  DrawSequence(const data::Draws& draws, int64_t place) : draws_(draws), place_(place) {}

  double uniform(double low = 0, double high = 1) { return low + (high - low) * draws_.uniform(place_, next_++); }
  bool happens(double p) { return uniform() < p; }
  /// In [0, count).
  int64_t integer(int64_t count) { return draws_.integer(count, place_, next_++); }

  double normal() {
    const double radius = std::sqrt(-2 * log_uniform());
    return radius * std::cos(uniform(0, 2 * std::numbers::pi));
  }

  /// From Beta(alpha, alpha).
  double beta(double alpha) {
    const double own = log_gamma_variate(alpha);
    return 1 / (1 + std::exp(log_gamma_variate(alpha) - own));
  }

 private:
  double log_uniform() { return std::log1p(-uniform()); }

  /// Marsaglia and Tsang's method at shape + 1, scaled down. Small shapes give values that only a logarithm can hold.
  double log_gamma_variate(double shape) {
    const double d = shape + 2.0 / 3;
    while (true) {
      const double x = normal();
      const double v = std::pow(1 + x / std::sqrt(9 * d), 3);
      if (v > 0 && log_uniform() < x * x / 2 + d * (1 - v + std::log(v)))
        return std::log(d * v) + log_uniform() / shape;
    }
  }

  data::Draws draws_;
  int64_t place_;
  int64_t next_ = 0;
};

}  // namespace tessera::detail
