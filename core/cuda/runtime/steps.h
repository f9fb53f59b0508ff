#pragma once

#include <cstddef>

#include "core/cuda/kernels.h"
#include "core/dispatch/launch.h"

// Small steps around a library call. They run on the stream of `work`, as part of that launch.
namespace tessera::detail::cuda {

template <Operation T>
void run_step(const Launch& work, const T& op) {
  run(op, work.part(op));
}

/// out = source, broadcast and cast. Both are floating.
void copy_step(const Launch& work, const Array& out, const Array& source);
/// out += addend, broadcast.
void add_step(const Launch& work, const Array& out, const Array& addend);
/// Sums `source` over the dimensions where `out` has size 1.
void sum_step(const Launch& work, const Array& out, const Array& source);

/// Bytes from the caching allocator; undefined, so with null data, for none. It may be dropped as soon as the work
/// that uses it is queued, since the allocator reuses memory in stream order.
Array workspace(const Launch& work, size_t bytes);

}  // namespace tessera::detail::cuda
