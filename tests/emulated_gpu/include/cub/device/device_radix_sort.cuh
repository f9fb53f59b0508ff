#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "cuda_runtime_api.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUB's.
namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}

  T* Current() const { return d_buffers[selector]; }
  T* Alternate() const { return d_buffers[selector ^ 1]; }

  T* d_buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  template <class Value>
  static cudaError_t SortPairs(void* workspace, size_t& bytes, DoubleBuffer<uint64_t>& keys,
                               DoubleBuffer<Value>& values, int64_t count, int begin_bit, int end_bit,
                               cudaStream_t /*stream*/) {
    bytes = 1;
    if (workspace == nullptr) return cudaSuccess;
    const auto digits = [&](int64_t i) { return keys.Current()[i] << (64 - end_bit) >> (64 - end_bit + begin_bit); };
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return digits(a) < digits(b); });
    for (int64_t i = 0; i < count; ++i) {
      keys.Alternate()[i] = keys.Current()[order[i]];
      values.Alternate()[i] = values.Current()[order[i]];
    }
    keys.selector ^= 1;
    values.selector ^= 1;
    return cudaSuccess;
  }
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
