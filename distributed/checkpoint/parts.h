#pragma once

#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"
#include "distributed/process_group.h"

// This rank's part of a tensor, described alike whether or not the tensor is distributed.
namespace tessera::detail {

Placement whole_placement(const Shape& shape);
/// Throws if the tensor is distributed over other ranks than the group's.
Placement placement_in(const dist::ProcessGroup& group, const Tensor& tensor);

/// The owned elements, in full precision: flat if the tensor is distributed. Its owner has absorbed any edits.
const Array& owned_values(const Tensor& tensor);
/// Overwrites them from a flat array. The caller then has the owner reload them.
void set_owned_values(const Tensor& tensor, const Array& owned);

/// Flat zeros in host memory, one for each owned element.
Array host_part(const Placement& placement, DType dtype);

/// Elements that are consecutive both in a stored box and in the storage that they are wanted in.
struct Run {
  int64_t source;
  int64_t target;
  int64_t count;
};

/// What the row-major box at `start` has for `wanted`, in the order in which it lies in the box.
std::vector<Run> runs_from(const Shape& start, const Shape& shape, const std::vector<Piece>& wanted);
/// Copies a run between flat host arrays of one dtype.
void copy_run(const Array& target, const Array& source, const Run& run);

}  // namespace tessera::detail
