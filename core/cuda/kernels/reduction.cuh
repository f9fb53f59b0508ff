#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/cuda/kernels/vector.cuh"
#include "core/portable/elementwise.h"

// One deterministic reduction for every kernel that needs one. A problem has `slots` independent results, each a
// combination of `length` terms, and is described by a type with these members:
//
//   using Value;                                  what accumulates
//   static constexpr Fn combine;                  add, maximum or minimum
//   static constexpr int width;                   values per slot
//   static constexpr int batch;                   terms that a thread has in flight at once
//   Slot slot(int64_t number) const;              whatever a slot's terms have in common
//   Vector<Value, width> term(const Slot&, int64_t position) const;
//   int64_t target(const Slot&, int k) const;     the index of the slot's value k among the results
//
// Two more are optional:
//
//   static void merge(Vector& total, const Vector& other);   in place of `combine`, which then only gives the identity
//   void finish(const Slot&, const Vector& total) const;     in place of `target` and the destination
namespace tessera::detail::cuda {

template <Fn Combine, class A>
__device__ __forceinline__ A combined(A a, A b) {
  return Elementwise<Combine>::apply(a, b, A(0), A(0));
}

template <Fn Combine, class A>
__device__ __forceinline__ A identity_of() {
  using Limits = std::numeric_limits<A>;
  if constexpr (Combine == Fn::add) {
    return 0;
  } else if constexpr (std::is_integral_v<A>) {
    return Combine == Fn::maximum ? Limits::lowest() : Limits::max();
  } else {
    return Combine == Fn::maximum ? -Limits::infinity() : Limits::infinity();
  }
}

/// Where results go: `boundary` of them to each array in turn. Those of an absent array are dropped.
struct Destination {
  void* first;
  DType dtype;
  double scale = 1;  ///< Of floating results.
  void* second = nullptr;
  void* third = nullptr;
  int64_t boundary = std::numeric_limits<int64_t>::max();

  template <class A>
  __device__ __forceinline__ void write(int64_t index, A value) const {
    if constexpr (std::is_floating_point_v<A>) value *= static_cast<A>(scale);
    const int array = index < boundary ? 0 : (index - boundary < boundary ? 1 : 2);
    void* data = array == 0 ? first : (array == 1 ? second : third);
    if (data != nullptr) store_as(data, dtype, index - array * boundary, value);
  }
};

struct ReductionShape {
  int64_t slots;
  int64_t length;
  /// Whether a slot's terms are neighbours in memory, rather than the slots. Neighbouring threads follow suit.
  bool terms_adjacent;
};

/// How a launch shares out the work.
struct ReductionTiling {
  explicit ReductionTiling(const ReductionShape& shape);

  int lanes;       ///< Threads of a block that share a slot.
  int64_t blocks;  ///< That cover the slots.
  int64_t splits;  ///< Blocks that share a slot. If several do, a second launch combines their results.
};

/// Combines the rows of `partial`, a row-major [splits, results] array of a compute type.
void combine_splits(const Launch& work, Fn combine, const Array& partial, const Destination& destination);

template <class Problem, class Values>
__device__ __forceinline__ void merge_into(Values& total, const Values& other) {
  if constexpr (requires { Problem::merge(total, other); }) {
    Problem::merge(total, other);
  } else {
    for (int k = 0; k < Problem::width; ++k) total[k] = combined<Problem::combine>(total[k], other[k]);
  }
}

/// Adds whole batches of terms to `total`, and moves `position` past them. A batch is read before any of it is used.
template <int Batch, class Problem, class Slot, class Values>
__device__ __forceinline__ void accumulate(const Problem& problem, const Slot& slot, int64_t& position, int64_t step,
                                           int64_t end, Values& total) {
#pragma unroll 1
  for (; position + (Batch - 1) * step < end; position += Batch * step) {
    Values terms[Batch];
    for (int i = 0; i < Batch; ++i) terms[i] = problem.term(slot, position + i * step);
    for (const Values& term : terms) merge_into<Problem>(total, term);
  }
}

template <class Problem>
__global__ void __launch_bounds__(block_size)
    reduction_kernel(const __grid_constant__ Problem problem, ReductionShape shape, int lanes,
                     Destination destination) {
  using Value = typename Problem::Value;
  constexpr int width = Problem::width;
  __shared__ Value exchange[width][block_size];

  const auto thread = static_cast<int>(threadIdx.x);
  const int slots_per_block = block_size / lanes;
  const int lane = shape.terms_adjacent ? thread % lanes : thread / slots_per_block;
  const int64_t number =
      int64_t{blockIdx.x} * slots_per_block + (shape.terms_adjacent ? thread / lanes : thread % slots_per_block);
  // Threads past the last slot add nothing, but stay for the barriers.
  const bool active = number < shape.slots;
  const auto slot = problem.slot(active ? number : 0);
  const int64_t end = active ? shape.length : 0;
  const int64_t step = int64_t{gridDim.y} * lanes;

  Vector<Value, width> total = repeated<width>(identity_of<Problem::combine, Value>());
  int64_t position = int64_t{blockIdx.y} * lanes + lane;
  if constexpr (Problem::batch > 1) accumulate<Problem::batch>(problem, slot, position, step, end, total);
  accumulate<1>(problem, slot, position, step, end, total);

  // Each round writes entries that no earlier round used, so one barrier a round is enough.
  const int lane_stride = shape.terms_adjacent ? 1 : slots_per_block;
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) {
      for (int k = 0; k < width; ++k) exchange[k][thread] = total[k];
    }
    __syncthreads();
    if (lane < half) {
      Vector<Value, width> of_partner;
      for (int k = 0; k < width; ++k) of_partner[k] = exchange[k][thread + half * lane_stride];
      merge_into<Problem>(total, of_partner);
    }
  }
  if (lane != 0 || !active) return;

  if constexpr (requires { problem.finish(slot, total); }) {
    problem.finish(slot, total);
  } else {
    // By way of shared memory, so that the code of `write` is not repeated for each value.
    for (int k = 0; k < width; ++k) exchange[k][thread] = total[k];
#pragma unroll 1
    for (int k = 0; k < width; ++k) {
      destination.write(blockIdx.y * shape.slots * width + problem.target(slot, k), exchange[k][thread]);
    }
  }
}

/// The second launch of a reduction, whose terms are the results of the first one's splits.
template <class Problem>
void reduce_splits(const Launch& work, const Problem& problem, int64_t slots, int64_t splits,
                   const Destination& destination) {
  // These results are few and cached, so latency counts for more than coalescing.
  const int lanes = power_of_two_for(splits / 2, block_size / power_of_two_for(slots, 8));
  launch_kernel(reduction_kernel<Problem>, {ceil_div(slots, block_size / lanes)}, work, problem, {slots, splits, false},
                lanes, destination);
}

template <class Problem>
void reduce(const Launch& work, const Problem& problem, const ReductionShape& shape, const Destination& destination) {
  const ReductionTiling tiling(shape);
  const Grid grid{tiling.blocks, tiling.splits};
  if (tiling.splits == 1)
    return launch_kernel(reduction_kernel<Problem>, grid, work, problem, shape, tiling.lanes, destination);

  const Array partial =
      scratch(work, {tiling.splits, shape.slots * Problem::width}, dtype_of<typename Problem::Value>());
  launch_kernel(reduction_kernel<Problem>, grid, work, problem, shape, tiling.lanes, {partial.data(), partial.dtype()});
  combine_splits(work, Problem::combine, partial, destination);
}

/// Sums over N, H and W of channels-last images into a dense [C] array.
void sum_pixels(const Launch& work, const Array& images, const Array& out);

}  // namespace tessera::detail::cuda
