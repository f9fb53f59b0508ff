#include <bit>

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/cuda/kernels/sort.cuh"
#include "core/cuda/kernels/vector.cuh"
#include "core/portable/indexing.h"
#include "core/settings.h"

namespace tessera::detail::cuda {
namespace {

template <class Word>
__global__ void gather_kernel(const __grid_constant__ Offsets<3> offsets, IndexedAxis axis, int element_bytes,
                              const char* source, const int64_t* index, char* out) {
  const int64_t i = thread_index();
  if (i >= offsets.count()) return;
  const auto [to, at, from] = offsets.at(i).of;
  Word word{};
  if (axis.admits(index[at])) word = word_at<const Word>(source, from + index[at] * axis.stride, element_bytes);
  word_at<Word>(out, to, element_bytes) = word;
}

template <class A>
__global__ void atomic_scatter_kernel(const __grid_constant__ Offsets<3> offsets, IndexedAxis axis, const void* source,
                                      DType dtype, const int64_t* index, A* out) {
  const int64_t i = thread_index();
  if (i >= offsets.count()) return;
  const auto [from, at, to] = offsets.at(i).of;
  if (axis.admits(index[at])) atomicAdd(out + to + index[at] * axis.stride, load_as<A>(source, dtype, from));
}

/// What one index moves in an ordered scatter: the plan's innermost loop where it can, else one element.
struct Slice {
  int64_t length = 1;
  int64_t source_stride = 0;
  int64_t out_stride = 0;
};

/// Pairs each slice's offset in the output, or `nowhere`, with its offset in the source.
__global__ void route_kernel(const __grid_constant__ Offsets<3> slices, IndexedAxis axis, const int64_t* index,
                             uint64_t nowhere, uint64_t* targets, int64_t* origins) {
  const int64_t i = thread_index();
  if (i >= slices.count()) return;
  const auto [from, at, to] = slices.at(i).of;
  targets[i] = axis.admits(index[at]) ? static_cast<uint64_t>(to + index[at] * axis.stride) : nowhere;
  origins[i] = from;
}

/// The threads of the first of several slices with one target add them all, in order.
template <class A>
__global__ void ordered_scatter_kernel(int64_t slices, Slice slice, uint64_t nowhere, const uint64_t* targets,
                                       const int64_t* origins, const void* source, DType dtype, A* out) {
  const int64_t first = thread_index() / slice.length;
  const int64_t element = thread_index() % slice.length;
  if (first >= slices) return;
  const uint64_t target = targets[first];
  if (target == nowhere || (first > 0 && targets[first - 1] == target)) return;
  A* address = out + target + element * slice.out_stride;
  A sum = *address;
  for (int64_t i = first; i < slices && targets[i] == target; ++i) {
    sum += load_as<A>(source, dtype, origins[i] + element * slice.source_stride);
  }
  *address = sum;
}

template <class A>
void scatter_in_order(const op::ScatterAdd& args, const Launch& work, const IndexedLoops& loops) {
  const Array& source = args.source;
  LoopPlan plan = loops.plan;
  Slice slice;
  if (plan.strides[IndexedLoops::index][0] == 0 && plan.strides[IndexedLoops::table][0] != 0) {
    slice = {plan.sizes[0], plan.strides[IndexedLoops::visited][0], plan.strides[IndexedLoops::table][0]};
    plan = in_groups(plan, slice.length);
  }
  const auto nowhere =
      static_cast<uint64_t>(last_offset(plan, IndexedLoops::table) + (loops.axis.size - 1) * loops.axis.stride + 1);
  Pairs routes(work, plan.numel);
  launch_kernel(route_kernel, grid_for(plan.numel), work, Offsets<3>(plan), loops.axis, args.index.data<int64_t>(),
                nowhere, routes.key_data(), routes.value_data());
  routes.sort(work, static_cast<int>(std::bit_width(nowhere)));
  launch_kernel(ordered_scatter_kernel<A>, grid_for(loops.plan.numel), work, plan.numel, slice, nowhere,
                routes.key_data(), routes.value_data(), source.data(), source.dtype(), args.out.data<A>());
}

template <class A>
void scatter_add(const op::ScatterAdd& args, const Launch& work, const IndexedLoops& loops) {
  if (is_deterministic()) return scatter_in_order<A>(args, work, loops);
  const Array& source = args.source;
  launch_kernel(atomic_scatter_kernel<A>, grid_for(loops.plan.numel), work, Offsets<3>(loops.plan), loops.axis,
                source.data(), source.dtype(), args.index.data<int64_t>(), args.out.data<A>());
}

__global__ void arange_kernel(int64_t count, Progression progression, void* out, DType dtype) {
  const int64_t i = thread_index();
  if (i < count) progression.store(out, dtype, i);
}

}  // namespace

void run(const op::Gather& args, const Launch& work) {
  const Array& source = args.source;
  const Array& out = args.out;
  const IndexedLoops loops = plan_indexing(args, work, out, source);
  const int64_t width = widest_group(out.dtype(), [&](int64_t candidate) {
    return loops.moves_slices() && loops.axis.stride % candidate == 0 &&
           allows_groups(loops.plan, IndexedLoops::visited, out, candidate) &&
           allows_groups(loops.plan, IndexedLoops::table, source, candidate);
  });
  const auto size = static_cast<int>(element_size(out.dtype()));
  const Offsets<3> offsets(in_groups(loops.plan, width));
  with_word(width * size, [&]<class Word>() {
    launch_kernel(gather_kernel<Word>, grid_for(offsets.count()), work, offsets, loops.axis, size, source.data<char>(),
                  args.index.data<int64_t>(), out.data<char>());
  });
}

void run(const op::ScatterAdd& args, const Launch& work) {
  const Array& out = args.out;
  const IndexedLoops loops = plan_indexing(args, work, args.source, out);
  if (out.dtype() == DType::f64) return scatter_add<double>(args, work, loops);
  scatter_add<float>(args, work, loops);
}

void run(const op::Arange& args, const Launch& work) {
  const Array& out = args.out;
  launch_kernel(arange_kernel, grid_for(out.numel()), work, out.numel(), Progression(args), out.data(), out.dtype());
}

}  // namespace tessera::detail::cuda
