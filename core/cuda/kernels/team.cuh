#pragma once

#include <bit>
#include <cstdint>

#include "core/cuda/kernels/reduction.cuh"

namespace tessera::detail::cuda {

/// Combines a value over each aligned group of `lanes` threads, which is a power of two up to the block. All
/// threads of the block must call it, and all of a group get the same result.
template <class T, class Combine>
__device__ __forceinline__ T combine_lanes(T value, int lanes, const Combine& combine) {
  for (int distance = (lanes < warp_size ? lanes : warp_size) / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  if (lanes <= warp_size) return value;

  __shared__ T of_warp[block_size / warp_size];
  if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  const int first = (static_cast<int>(threadIdx.x) & -lanes) / warp_size;
  value = of_warp[first];
  for (int warp = 1; warp < lanes / warp_size; ++warp) value = combine(value, of_warp[first + warp]);
  __syncthreads();  // The next call writes here again.
  return value;
}

template <Fn Combine, class A>
__device__ __forceinline__ A combine_lanes(A value, int lanes) {
  return combine_lanes(value, lanes, [](A a, A b) { return combined<Combine>(a, b); });
}

/// A row-major matrix whose rows are each worked on by a team of threads, in vectors of `width` elements.
struct RowTeams {
  RowTeams(const Array& matrix, int width) : rows(matrix.size(0)), columns(matrix.size(1)) {
    const int64_t vectors = columns / width;
    lanes = vectors > 8 * warp_size ? block_size : power_of_two_for(vectors, warp_size);
    lane_bits = std::countr_zero(static_cast<unsigned>(lanes));
  }

  Grid grid() const { return grid_for(rows * lanes); }

  int64_t rows;
  int64_t columns;
  int lanes;
  int lane_bits;
};

/// A thread's view of its team. Kernels pass over a row several times and leave it to the cache to keep the row.
/// Teams past the last row see an empty one, because they must take part in `sum` and `max`.
template <int Width>
class Team {
 public:
  __device__ explicit Team(const RowTeams& teams)
      : lanes_(teams.lanes),
        lane_(static_cast<int>(threadIdx.x) & (lanes_ - 1)),
        row_(thread_index() >> teams.lane_bits),
        columns_(row_ < teams.rows ? teams.columns : 0) {
    if (columns_ == 0) row_ = 0;
  }

  __device__ int lanes() const { return lanes_; }
  __device__ int64_t row() const { return row_; }
  __device__ int64_t row_start() const { return row_ * columns_; }
  /// Whether this is the one thread that writes the row's scalar results.
  __device__ bool leads() const { return lane_ == 0 && columns_ != 0; }

  /// Calls `body(column)` for the first column of each vector that falls to this thread.
  template <class Body>
  __device__ __forceinline__ void for_each_vector(const Body& body) const {
#pragma unroll 2
    for (int64_t column = lane_ * Width; column < columns_; column += lanes_ * Width) body(column);
  }

  /// Calls `body(value)` for each element of the row that falls to this thread.
  template <class T, class Body>
  __device__ __forceinline__ void for_each_value(const T* matrix, const Body& body) const {
    for_each_vector([&](int64_t column) {
      const auto values = load<Width>(matrix + row_start() + column);
      for (int k = 0; k < Width; ++k) body(values[k]);
    });
  }

  template <class A>
  __device__ __forceinline__ A sum(A value) const {
    return combine_lanes<Fn::add>(value, lanes_);
  }

  template <class A>
  __device__ __forceinline__ A max(A value) const {
    return combine_lanes<Fn::maximum>(value, lanes_);
  }

 private:
  int lanes_;
  int lane_;
  int64_t row_;
  int64_t columns_;
};

}  // namespace tessera::detail::cuda
