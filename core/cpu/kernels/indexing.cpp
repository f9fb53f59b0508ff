#include "core/portable/indexing.h"

#include <algorithm>
#include <cstring>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/runs.h"
#include "core/cpu/parallel.h"
#include "core/portable/element_types.h"

namespace tessera::detail::cpu {
namespace {

constexpr int64_t grain = 1 << 15;

template <class Bits>
void gather(const IndexedLoops& loops, const Bits* source, const int64_t* index, Bits* out) {
  const IndexedAxis& axis = loops.axis;
  const bool slices = loops.moves_slices();
  const auto copy_run = [&](const std::array<int64_t, 3>& offsets, int64_t count) {
    auto [to, at, from] = offsets;
    if (slices) {
      if (axis.admits(index[at])) {
        std::memcpy(out + to, source + from + index[at] * axis.stride, count * sizeof(Bits));
      } else {
        std::memset(out + to, 0, count * sizeof(Bits));
      }
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      out[to] = axis.admits(index[at]) ? source[from + index[at] * axis.stride] : Bits{0};
      to += loops.plan.strides[IndexedLoops::visited][0];
      at += loops.plan.strides[IndexedLoops::index][0];
      from += loops.plan.strides[IndexedLoops::table][0];
    }
  };
  parallel_for(loops.plan.numel, slices ? 8 * grain : grain,
               [&](int64_t begin, int64_t end) { for_each_inner_run<3>(loops.plan, begin, end, copy_run); });
}

/// Adds the elements whose index is in [first, last).
template <class T>
void scatter_add(const IndexedLoops& loops, const T* source, const int64_t* index, Wide<T>* out, int64_t first,
                 int64_t last) {
  const IndexedAxis& axis = loops.axis;
  const bool slices = loops.moves_slices();
  const auto owns = [&](int64_t target) { return axis.admits(target) && target >= first && target < last; };
  for_each_inner_run<3>(loops.plan, 0, loops.plan.numel, [&](const std::array<int64_t, 3>& offsets, int64_t count) {
    auto [from, at, to] = offsets;
    if (slices) {
      if (!owns(index[at])) return;
      Wide<T>* slice = out + to + index[at] * axis.stride;
      for (int64_t i = 0; i < count; ++i) slice[i] += convert<Wide<T>>(source[from + i]);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (owns(index[at])) out[to + index[at] * axis.stride] += convert<Wide<T>>(source[from]);
      from += loops.plan.strides[IndexedLoops::visited][0];
      at += loops.plan.strides[IndexedLoops::index][0];
      to += loops.plan.strides[IndexedLoops::table][0];
    }
  });
}

}  // namespace

void run(const op::Gather& args, const Launch& work) {
  const Array& source = args.source;
  const Array& out = args.out;
  const IndexedLoops loops = plan_indexing(args, work, out, source);
  with_element_bits(out.dtype(), [&]<class Bits>() {
    gather(loops, source.data<Bits>(), args.index.data<int64_t>(), out.data<Bits>());
  });
}

void run(const op::ScatterAdd& args, const Launch& work) {
  const Array& source = args.source;
  const Array& out = args.out;
  const IndexedLoops loops = plan_indexing(args, work, source, out);
  // Each thread owns a range of targets, so sums keep their order. All threads read every index, which pays only
  // where an index stands for a slice.
  const int64_t targets = loops.axis.size;
  const int threads = loops.moves_slices() ? threads_for(loops.plan.numel, grain) : 1;
  with_floating_element(source.dtype(), [&]<class T>() {
    parallel_for(threads, 1, [&](int64_t begin, int64_t end) {
      scatter_add(loops, source.data<T>(), args.index.data<int64_t>(), out.data<Wide<T>>(), targets * begin / threads,
                  targets * end / threads);
    });
  });
}

void run(const op::Arange& args, const Launch& /*work*/) {
  const Array& out = args.out;
  const Progression progression(args);
  parallel_for(out.numel(), grain, [&, data = out.data(), dtype = out.dtype()](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) progression.store(data, dtype, i);
  });
}

}  // namespace tessera::detail::cpu
