#pragma once

#include <cstddef>
#include <vector>

namespace tessera::detail {

struct Eigenpair {
  double value;
  std::vector<double> vector;  ///< Of length 1, with its largest element positive.
};

/// Of a small symmetric matrix, largest first. Eigen is not used: its code must stay with the kernels' compiler flags.
std::vector<Eigenpair> symmetric_eigenpairs(std::vector<double> matrix, size_t size);

}  // namespace tessera::detail
