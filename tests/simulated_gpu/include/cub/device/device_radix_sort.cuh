#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "cuda_runtime.h"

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
                               cudaStream_t stream) {
    bytes = 1;
    if (workspace == nullptr) return cudaSuccess;
    namespace simulated = tessera::test::simulated;
    const cudaError_t status = simulated::launch(nullptr, stream, {}, [=] {
      const auto on_host = [count]<class T>(T* data) {
        return reinterpret_cast<T*>(simulated::resolve(data, count * sizeof(T)));
      };
      const uint64_t* old_keys = on_host(keys.Current());
      const auto digits = [&](int64_t i) { return old_keys[i] << (64 - end_bit) >> (64 - end_bit + begin_bit); };
      std::vector<int64_t> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, digits);
      const auto reorder = [&](const auto& buffers) {
        const auto* from = on_host(buffers.Current());
        std::ranges::transform(order, on_host(buffers.Alternate()), [from](int64_t i) { return from[i]; });
      };
      reorder(keys);
      reorder(values);
    });
    keys.selector ^= 1;
    values.selector ^= 1;
    return status;
  }
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
