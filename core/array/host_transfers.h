#pragma once

#include <span>
#include <utility>

#include "core/array/array.h"

// Copies between the host and a GPU that overlap with other work. `copy_into` makes the plain ones.
namespace tessera::detail {

/// Uninitialised, row-major host memory that `gpu` can write directly. The process caches it for reuse, and
/// `memory_stats` does not count it.
Array pinned_array(const Shape& shape, DType dtype, Device gpu);

/// Copies each contiguous array on one GPU (second) into a `pinned_array` like it (first), and waits once for all.
void download_all(std::span<const std::pair<Array, Array>> copies);

/// A copy of a host array that travels beside the work already queued on the GPU's current stream, which then waits for
/// it. `turn` counts the uploads of a series, such as a loader's batches.
Array upload_beside(const Array& source, Device gpu, int64_t turn);

}  // namespace tessera::detail
