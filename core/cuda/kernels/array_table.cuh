#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/cuda/kernels/launch_kernel.cuh"

namespace tessera::detail::cuda {

/// Lets one launch cover many arrays, a block per chunk. The table travels as a kernel argument (up to 32 KB are
/// allowed), so it needs no copy to the device and a captured graph keeps it. `Entry::size` counts an array's elements.
template <class Entry>
struct ArrayTable {
  static constexpr int capacity = 192;
  static constexpr int64_t chunk_size = 16 * block_size;

  struct Chunk {
    int entry;
    int64_t begin;
    int64_t end;
  };

  /// Takes as many entries from `first` on as fit.
  ArrayTable(const std::vector<Entry>& all, size_t first)
      : count(static_cast<int>(std::min<size_t>(capacity, all.size() - first))) {
    for (int i = 0; i < count; ++i) {
      entries[i] = all[first + i];
      first_chunks[i + 1] = first_chunks[i] + static_cast<int>(ceil_div(entries[i].size, chunk_size));
    }
  }

  int chunks() const { return first_chunks[count]; }

  __device__ Chunk chunk_of_block() const {
    const auto block = static_cast<int>(blockIdx.x);
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_chunks[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const int64_t begin = (block - first_chunks[low]) * chunk_size;
    return {low, begin, begin + chunk_size < entries[low].size ? begin + chunk_size : entries[low].size};
  }

  int count;
  int first_chunks[capacity + 1] = {};
  Entry entries[capacity] = {};
};

/// Shares [begin, end) among a block's threads. Calls `body(offset, width)`, where `width` is an integral constant:
/// `Width` as far as the arrays are aligned and long enough, then 1.
template <int Width, class Body>
__device__ __forceinline__ void for_each_in_chunk(int64_t begin, int64_t end, bool aligned, const Body& body) {
  const int64_t middle = aligned ? end - (end - begin) % Width : begin;
  for (int64_t i = begin + threadIdx.x * Width; i < middle; i += block_size * Width) {
    body(i, std::integral_constant<int, Width>{});
  }
  for (int64_t i = middle + threadIdx.x; i < end; i += block_size) body(i, std::integral_constant<int, 1>{});
}

}  // namespace tessera::detail::cuda
