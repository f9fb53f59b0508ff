#pragma once

#include <cstdint>
#include <vector>

#include "data/dataset.h"

namespace tessera::detail {

/// `default_collate`, whose errors name each sample by its entry in `indices`.
std::vector<Tensor> stack_samples(const std::vector<data::Sample>& samples, const std::vector<int64_t>& indices);

}  // namespace tessera::detail
