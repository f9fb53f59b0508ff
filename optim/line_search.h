#pragma once

#include <cstdint>
#include <functional>

#include "autograd/tensor.h"

namespace tessera::detail {

/// The objective at one distance along a direction.
struct LinePoint {
  double distance = 0;
  double loss = 0;
  double slope = 0;  ///< The derivative along the direction.
  Tensor gradient;
};

/// Looks for a point that meets the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6), with
/// PyTorch's constants and safeguards. It tries `guess` and at most `most_retries` other distances, and stops early
/// when the interval is shorter than `resolution`. It then returns the best point that it has.
LinePoint strong_wolfe_search(const LinePoint& start, double guess, int64_t most_retries, double resolution,
                              const std::function<LinePoint(double distance)>& evaluate);

}  // namespace tessera::detail
