#include <cstddef>
#include <limits>
#include <numeric>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/parallel.h"
#include "core/portable/element_types.h"
#include "core/portable/is_nan.h"

namespace tessera::detail::cpu {
namespace {

using Kind = op::Reduce::Kind;

/// How many values a partial sum takes before it moves to the wide total, which bounds its rounding error.
constexpr int64_t partial_length = 64;
/// A run of fewer elements is too short for a vector loop.
constexpr int64_t short_run = 16;

template <Kind How, class T>
constexpr T identity() {
  using Limits = std::numeric_limits<T>;
  if (How == Kind::sum) return 0;
  if (How == Kind::max) return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  return Limits::has_infinity ? Limits::infinity() : Limits::max();
}

template <Kind How, class T>
T combine(T total, T value) {
  if constexpr (How == Kind::sum) return total + value;
  const bool better = How == Kind::max ? value > total : value < total;
  return better || is_nan(value) ? value : total;
}

/// Reduces at most a tile of contiguous values.
template <Kind How, class T>
T combine_run(const T* values, int64_t count) {
  constexpr int64_t lanes = 32;
  T total = identity<How, T>();
  int64_t done = 0;
  if (count >= lanes) {
    std::array<T, lanes> totals;
    std::copy_n(values, lanes, totals.begin());
    for (done = lanes; done + lanes <= count; done += lanes) {
#pragma omp simd
      for (int64_t i = 0; i < lanes; ++i) totals[i] = combine<How>(totals[i], values[done + i]);
    }
    for (int64_t half = lanes / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half; ++i) totals[i] = combine<How>(totals[i], totals[i + half]);
    }
    total = totals[0];
  }
  for (; done < count; ++done) total = combine<How>(total, values[done]);
  return total;
}

/// The loops over the outputs and those over each output's inputs. Array 0 is the input and array 1 the output. The
/// innermost loop of one of the two is the vector loop: it advances by runs of `run` elements.
struct ReducePlan {
  LoopPlan kept{.numel = 1};
  LoopPlan reduced{.numel = 1};
  bool across_outputs = false;  ///< Whether the vector loop is a kept one.
  int64_t length = 1;           ///< Of the vector loop, in elements.
  int64_t run = 1;
  int64_t input_stride = 0;
  int64_t output_stride = 0;

  ReducePlan(const Array& x, const Array& out) {
    const LoopPlan all = plan_loops(std::array{x, out.expand(x.shape())});
    for (int loop = 0; loop < all.rank; ++loop) {
      LoopPlan& plan = all.strides[1][loop] == 0 ? reduced : kept;
      plan.sizes[plan.rank] = all.sizes[loop];
      plan.strides[0][plan.rank] = all.strides[0][loop];
      plan.strides[1][plan.rank++] = all.strides[1][loop];
      plan.numel *= all.sizes[loop];
    }
    for (LoopPlan* plan : {&kept, &reduced}) {
      if (plan->rank == 0) plan->sizes[plan->rank++] = 1;
    }
    across_outputs = all.sizes[0] >= short_run ? all.strides[1][0] != 0 : kept.sizes[0] > reduced.sizes[0];
    LoopPlan& vectorised = across_outputs ? kept : reduced;
    length = vectorised.sizes[0];
    run = std::min(length, tile_elements);
    input_stride = vectorised.strides[0][0];
    output_stride = vectorised.strides[1][0];
    coarsen_loop(vectorised, 0, run);
  }

  int64_t run_at(const LoopCursor& cursor) const { return std::min(run, length - cursor.index(0) * run); }
};

template <Kind How, class T>
class Reduction {
 public:
  Reduction(const Array& x, const Array& out, double scale)
      : x_(x),
        out_(out),
        scale_(scale),
        plan_(x, out),
        load_(tile_copier(dtype_of<T>(), x.dtype())),
        store_(tile_copier(out.dtype(), dtype_of<Total>())) {}

  void run() const {
    const int threads = threads_for(x_.numel(), elements_per_thread);
    const int64_t groups = plan_.kept.numel;
    if (threads > 1 && groups < 4 * int64_t{threads}) {
      run_in_parts(threads);
      return;
    }
    parallel_for(groups, groups / threads, [this](int64_t begin, int64_t end) {
      std::array<Total, tile_elements> totals;
      LoopCursor group(plan_.kept, begin);
      for (int64_t i = begin; i < end; ++i, group.advance()) {
        accumulate(totals.data(), group, 0, plan_.reduced.numel);
        store(totals.data(), group);
      }
    });
  }

 private:
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

  /// With few outputs, each thread takes a part of every output's inputs.
  void run_in_parts(int64_t parts) const {
    const int64_t groups = plan_.kept.numel;
    const int64_t width = plan_.across_outputs ? plan_.run : 1;
    const int64_t steps = plan_.reduced.numel;
    const Array scratch = Array::empty({parts, groups, width}, dtype_of<Total>(), out_.device());
    auto* partials = scratch.data<Total>();
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t job = begin * groups; job < end * groups; ++job) {
        const int64_t part = job / groups;
        accumulate(partials + job * width, {plan_.kept, job % groups}, steps * part / parts,
                   steps * (part + 1) / parts);
      }
    });
    for (int64_t index = 0; index < groups; ++index) {
      const LoopCursor group(plan_.kept, index);
      Total* totals = partials + index * width;
      for (int64_t part = 1; part < parts; ++part) {
        const Total* others = totals + part * groups * width;
        for (int64_t i = 0; i < outputs_in(group); ++i) totals[i] = combine<How>(totals[i], others[i]);
      }
      store(totals, group);
    }
  }

  int64_t outputs_in(const LoopCursor& group) const { return plan_.across_outputs ? plan_.run_at(group) : 1; }

  /// Reduces the steps [begin, end) of the reduced loops, for one group of outputs.
  void accumulate(Total* totals, const LoopCursor& group, int64_t begin, int64_t end) const {
    const int64_t outputs = outputs_in(group);
    std::fill_n(totals, outputs, identity<How, Total>());
    alignas(64) std::array<T, tile_elements> buffer;
    LoopCursor step(plan_.reduced, begin);
    if (!plan_.across_outputs) {
      Total total = *totals;
      for (int64_t i = begin; i < end; ++i, step.advance()) {
        const int64_t count = plan_.run_at(step);
        total = combine<How, Total>(total, combine_run<How>(load(group, step, count, buffer.data()), count));
      }
      *totals = total;
      return;
    }
    alignas(64) std::array<T, tile_elements> partials;
    for (int64_t first = begin; first < end; first += partial_length) {
      std::fill_n(partials.begin(), outputs, identity<How, T>());
      for (int64_t left = std::min(partial_length, end - first); left > 0; --left, step.advance()) {
        const T* values = load(group, step, outputs, buffer.data());
#pragma omp simd
        for (int64_t i = 0; i < outputs; ++i) partials[i] = combine<How>(partials[i], values[i]);
      }
      for (int64_t i = 0; i < outputs; ++i) totals[i] = combine<How, Total>(totals[i], partials[i]);
    }
  }

  const T* load(const LoopCursor& group, const LoopCursor& step, int64_t count, T* buffer) const {
    const void* source = input_ + (group.offset(0) + step.offset(0)) * element_size(x_.dtype());
    if (x_.dtype() == dtype_of<T>() && plan_.input_stride == 1) return static_cast<const T*>(source);
    load_(buffer, {}, source, {0, plan_.input_stride}, {1, count});
    return buffer;
  }

  void store(Total* totals, const LoopCursor& group) const {
    const int64_t outputs = outputs_in(group);
    if constexpr (How == Kind::sum && std::is_floating_point_v<T>) {
      for (int64_t i = 0; i < outputs; ++i) totals[i] *= scale_;
    }
    store_(output_ + group.offset(1) * element_size(out_.dtype()), {0, plan_.output_stride}, totals, {}, {1, outputs});
  }

  const Array& x_;
  const Array& out_;
  const std::byte* input_ = x_.data<std::byte>();
  std::byte* output_ = out_.data<std::byte>();
  double scale_;
  ReducePlan plan_;
  CopyTile load_;
  CopyTile store_;
};

template <Kind How>
void reduce_as(const Array& x, const Array& out, double scale) {
  with_compute_type(out.dtype(), [&]<class T>() { Reduction<How, T>(x, out, scale).run(); });
}

/// Reducing a dense matrix over its many short rows is faster in two stages, the first of which treats several rows as
/// one. Returns false, having done nothing, for any other reduction.
template <class Reduce>
bool try_two_stages(const Array& x, const Array& out, double scale, Reduce reduce) {
  constexpr int64_t short_row = 64;
  constexpr int64_t most_joined = 32;
  const int64_t columns = out.numel();
  if (columns == 1 || columns > short_row || x.numel() < 8 * tile_elements) return false;
  const LoopPlan plan = plan_loops(std::array{x, out.expand(x.shape())});
  const bool is_dense = plan.rank == 2 && plan.strides[0][0] == 1 && plan.strides[0][1] == columns;
  const int64_t joined = std::gcd(plan.sizes[1], most_joined);
  if (!is_dense || plan.strides[1][0] != 1 || joined == 1) return false;
  const Array partials = Array::empty({1, joined * columns}, compute_type(out.dtype()), out.device());
  reduce(x.as_strided({plan.sizes[1] / joined, joined * columns}, {joined * columns, 1}, x.offset()), partials, 1);
  reduce(partials.as_strided({joined, columns}, {columns, 1}, 0),
         out.as_strided({1, columns}, {columns, 1}, out.offset()), scale);
  return true;
}

}  // namespace

void run(const op::Reduce& args, const Launch& /*work*/) {
  constexpr std::array kernels{reduce_as<Kind::sum>, reduce_as<Kind::max>, reduce_as<Kind::min>};
  const auto kernel = kernels[static_cast<size_t>(args.kind)];
  if (try_two_stages(args.x, args.out, args.scale, kernel)) return;
  kernel(args.x, args.out, args.scale);
}

}  // namespace tessera::detail::cpu
