#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::detail {

struct Eigenpair {
  double value;
  std::vector<double> vector;  ///< Of length 1, with its largest element positive.
};

/// The eigenpairs of a small, symmetric, positive semi-definite matrix, largest first.
std::vector<Eigenpair> symmetric_eigenpairs(const std::vector<double>& matrix, int64_t size);

namespace cpu {

std::string eigen_version();

}  // namespace cpu
}  // namespace tessera::detail
