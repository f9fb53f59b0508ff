#include <array>

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/cuda/kernels/reduction.cuh"

namespace tessera::detail::cuda {
namespace {

/// A slot's offsets in the input and the output.
using Place = Offsets<2>::Result;

/// Any strides and dtype.
template <Fn Combine, class A>
struct StridedProblem {
  using Value = A;
  static constexpr Fn combine = Combine;
  static constexpr int width = 1;
  static constexpr int batch = 1;

  const void* x;
  DType dtype;
  Offsets<2> kept;
  Offsets<1> reduced;

  __device__ Place slot(int64_t number) const { return kept.at(number); }
  __device__ Vector<A, 1> term(const Place& place, int64_t position) const {
    return {{load_as<A>(x, dtype, place.of[0] + reduced.at(position).of[0])}};
  }
  __device__ int64_t target(const Place& place, int /*k*/) const { return place.of[1]; }
};

/// A sum along one stride, a vector at a time. The vector holds terms of one result, or else one term of several.
template <class T, bool TermsAdjacent>
struct VectorSum {
  using Value = Wide<T>;
  static constexpr Fn combine = Fn::add;
  static constexpr int width = TermsAdjacent ? 1 : vector_width<T>;
  static constexpr int batch = 4;

  const T* x;
  Offsets<2> kept;
  int64_t term_stride;
  int64_t out_stride;

  __device__ Place slot(int64_t number) const { return kept.at(number); }
  __device__ Vector<Value, width> term(const Place& place, int64_t position) const {
    const auto values = load<vector_width<T>>(x + place.of[0] + position * term_stride);
    if constexpr (TermsAdjacent) {
      Value sum = values[0];
      for (int k = 1; k < vector_width<T>; ++k) sum += values[k];
      return {{sum}};
    } else {
      return values;
    }
  }
  __device__ int64_t target(const Place& place, int k) const { return place.of[1] + k * out_stride; }
};

/// The loops over the results (of x, then out) and over the terms of one result (of x).
struct Loops {
  Loops(const Array& x, const Array& out) {
    Shape terms = x.shape();
    for (int dim = 0; dim < x.rank(); ++dim) terms[dim] = out.size(dim) == 1 ? x.size(dim) : 1;
    kept = plan_loops(std::array{x.as_strided(out.shape(), x.strides(), x.offset()), out});
    reduced = plan_loops(std::array{x.as_strided(terms, x.strides(), x.offset())});
    terms_adjacent = kept.numel == 1 || (reduced.numel > 1 && reduced.strides[0][0] < kept.strides[0][0]);
  }

  LoopPlan kept;
  LoopPlan reduced;
  bool terms_adjacent;
};

template <class T>
bool try_vector_sum(const Launch& work, const Array& x, const Loops& loops, const Destination& destination) {
  constexpr int width = vector_width<T>;
  const auto& [kept, reduced, terms_adjacent] = loops;
  const auto keeps_alignment = [](const LoopPlan& plan) {
    return plan.numel == 1 || std::all_of(plan.strides[0], plan.strides[0] + plan.rank,
                                          [](int64_t stride) { return stride % width == 0; });
  };
  if (reduced.rank != 1) return false;
  if (allows_groups(reduced, 0, x, width) && keeps_alignment(kept)) {
    reduce(work, VectorSum<T, true>{x.data<T>(), Offsets<2>(kept), width, 0}, {kept.numel, reduced.numel / width, true},
           destination);
    return true;
  }
  if (allows_groups(kept, 0, x, width) && keeps_alignment(reduced)) {
    const Offsets<2> groups(in_groups(kept, width));
    reduce(work, VectorSum<T, false>{x.data<T>(), groups, reduced.strides[0][0], kept.strides[1][0]},
           {groups.count(), reduced.numel, false}, destination);
    return true;
  }
  return false;
}

/// Calls `body` with the StridedProblem for these choices.
template <class Body>
void with_strided_problem(Fn combine, DType compute, const Array& x, const Loops& loops, const Body& body) {
  with_compute_type(compute, [&]<class A>() {
    const Offsets<2> kept(loops.kept);
    const Offsets<1> reduced(loops.reduced);
    if (combine == Fn::add) return body(StridedProblem<Fn::add, A>{x.data(), x.dtype(), kept, reduced});
    if (combine == Fn::maximum) return body(StridedProblem<Fn::maximum, A>{x.data(), x.dtype(), kept, reduced});
    body(StridedProblem<Fn::minimum, A>{x.data(), x.dtype(), kept, reduced});
  });
}

void reduce_array(const Launch& work, Fn combine, double scale, const Array& x, const Array& out) {
  const Loops loops(x, out);
  const Destination destination{out.data(), out.dtype(), scale};
  const DType compute = compute_type(out.dtype());
  bool done = false;
  if (combine == Fn::add && is_floating_point(x.dtype()) && compute_type(x.dtype()) == compute) {
    with_floating_element(x.dtype(), [&]<class T>() { done = try_vector_sum<T>(work, x, loops, destination); });
  }
  if (done) return;
  with_strided_problem(combine, compute, x, loops, [&](const auto& problem) {
    reduce(work, problem, {loops.kept.numel, loops.reduced.numel, loops.terms_adjacent}, destination);
  });
}

}  // namespace

ReductionTiling::ReductionTiling(const ReductionShape& shape) {
  constexpr int64_t terms_per_thread = 8;
  constexpr int64_t blocks_per_multiprocessor = 4;
  const int deserved = power_of_two_for(shape.length / terms_per_thread, block_size);
  if (shape.terms_adjacent) {
    lanes = std::max(deserved, power_of_two_for(shape.length, warp_size));
  } else {
    // Half a warp of adjacent slots reads whole cache lines.
    lanes = std::min(deserved, block_size / power_of_two_for(shape.slots, warp_size / 2));
  }
  blocks = ceil_div(shape.slots, block_size / lanes);
  // A second launch has to be earned: without it, threads would have at least four times their share.
  const int64_t possible = shape.length / (lanes * terms_per_thread);
  splits = possible < 4 ? 1 : std::min(possible, ceil_div(blocks_per_multiprocessor * multiprocessor_count(), blocks));
}

void combine_splits(const Launch& work, Fn combine, const Array& partial, const Destination& destination) {
  const Loops loops(partial, partial.narrow(0, 0, 1));
  with_strided_problem(combine, partial.dtype(), partial, loops, [&](const auto& problem) {
    reduce_splits(work, problem, partial.size(1), partial.size(0), destination);
  });
}

void sum_pixels(const Launch& work, const Array& images, const Array& out) {
  reduce_array(work, Fn::add, 1, images, out.as_strided({1, out.numel(), 1, 1}, {1, 1, 1, 1}, out.offset()));
}

void run(const op::Reduce& args, const Launch& work) {
  using Kind = op::Reduce::Kind;
  if (args.kind == Kind::sum) return reduce_array(work, Fn::add, args.scale, args.x, args.out);
  reduce_array(work, args.kind == Kind::max ? Fn::maximum : Fn::minimum, 1, args.x, args.out);
}

}  // namespace tessera::detail::cuda
