#pragma once

#include <cstdint>
#include <vector>

#include "autograd/tensor.h"

namespace tessera::detail {

/// Applies `linear` with `weights[g]` [out, in] to the next `counts[g]` of `rows` [N, in], for each group g in turn, as
/// one operation with one result [N, out]. The counts add up to N. A group without rows launches no product, and its
/// weight gets a gradient of zeros.
Tensor grouped_linear(const Tensor& rows, const std::vector<Tensor>& weights, const std::vector<int64_t>& counts);

}  // namespace tessera::detail
