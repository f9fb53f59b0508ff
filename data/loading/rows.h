#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "autograd/tensor.h"

// Tensors whose dimension 0 counts samples.
namespace tessera::detail {

/// The number of samples. Throws, naming `op`, unless there are tensors and they agree on it.
int64_t common_rows(std::string_view op, const std::vector<Tensor>& tensors);

/// Copies rows that are known to exist, on each tensor's device and without waiting for it.
std::vector<Tensor> gather_rows(const std::vector<Tensor>& tensors, const std::vector<int64_t>& rows);

/// Views of rows [start, start + length).
std::vector<Tensor> narrow_rows(std::vector<Tensor> tensors, int64_t start, int64_t length);

std::vector<Tensor> moved_to(std::vector<Tensor> tensors, Device device);

}  // namespace tessera::detail
