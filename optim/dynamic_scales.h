#pragma once

#include <string>
#include <vector>

#include "optim/grad_scaler.h"
#include "optim/state_reader.h"

namespace tessera::detail {

/// Scales that each follow a policy, as vectors on the device. They are updated in place.
struct DynamicScales {
  DynamicScales(const std::vector<double>& initial, const optim::ScalePolicy& rules);

  void move_to(Device device);
  /// `overflowed` is a bool vector.
  void update(const Tensor& overflowed);

  /// Entry i goes under `prefixes[i]`.
  void save(StateDict& state, const std::vector<std::string>& prefixes) const;
  DynamicScales loaded(StateReader& reader, const std::vector<std::string>& prefixes) const;

  optim::ScalePolicy policy;
  Tensor scales;  ///< f64
  Tensor clean_steps;
  Tensor overflows;
};

/// New scales that bring each layer's largest gradient element near the top of f16's range. `peaks` holds the largest
/// square that each layer saw at its present scale, or a negative number if it saw no 16-bit gradient.
Tensor scales_from_ranges(const Tensor& scales, const Tensor& peaks, const Tensor& overflowed,
                          const optim::ScalePolicy& policy);

}  // namespace tessera::detail
