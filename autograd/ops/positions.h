#pragma once

#include <string_view>

#include "autograd/tensor.h"

// What operations on indices and masks share. A check here runs on the device and reports as a kernel does, under
// `subject`, a literal such as "op: index". Use its result, because graph mode drops work that nothing reads.
namespace tessera::detail {

/// The index as i64. An element outside [0, size) is reported, and becomes 0.
Tensor checked_index(std::string_view op, const char* subject, const Tensor& index, int64_t size);
/// The same, but negative elements count from the end.
Tensor wrapped_index(std::string_view op, const char* subject, const Tensor& index, int64_t size);
/// An i64 scalar 0. The number of true elements is reported if there are any.
Tensor checked_none(const char* subject, const Tensor& violations);

/// Refuses graph mode and the meta device, for an operation that needs the values of `x` to know its result's shape.
void require_readable(std::string_view op, const Tensor& x,
                      std::string_view fix = "call it outside the step, or keep every element and mask with where()");
/// The ascending positions of the true elements in the flattened mask. Call `require_readable` first.
Tensor true_positions(const Tensor& mask);

void require_mask(std::string_view op, const Tensor& mask);
/// `vector` shaped to broadcast along dimension `dim` of a tensor of this rank.
Tensor along_dim(const Tensor& vector, int dim, int64_t rank);

}  // namespace tessera::detail
