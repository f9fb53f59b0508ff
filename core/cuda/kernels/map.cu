#include <array>
#include <cstring>

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/map.cuh"
#include "core/cuda/kernels/vector.cuh"
#include "core/portable/elementwise.h"

namespace tessera::detail::cuda {
namespace {

constexpr int max_operands = op::Map::max_operands;

template <Fn Function, class T>
__device__ __forceinline__ T evaluate_if_defined(const T (&x)[max_operands]) {
  if constexpr (std::is_integral_v<T> && info(Function).domain == Domain::real) {
    return 0;
  } else {
    return Elementwise<Function>::apply(x[0], x[1], x[2], x[3]);
  }
}

template <class T>
__device__ __forceinline__ T evaluate(Fn fn, const T (&x)[max_operands]) {
  switch (fn) {
#define TESSERA_CASE(name, operands, domain, expression) \
  case Fn::name:                                         \
    return evaluate_if_defined<Fn::name>(x);
    TESSERA_ELEMENTWISE_FUNCTIONS(TESSERA_CASE)
#undef TESSERA_CASE
  }
  return 0;
}

/// Any strides and dtypes. It picks the function at run time, which keeps the number of kernels to three.
template <class T>
__global__ void map_kernel(Fn fn, MapOperands<T> operands, const __grid_constant__ Offsets<max_operands + 1> offsets) {
  const int64_t i = thread_index();
  if (i >= offsets.count()) return;
  const auto at = offsets.at(i);
  T values[max_operands];
#pragma unroll
  for (int k = 0; k < max_operands; ++k) {
    const auto& input = operands.inputs[k];
    values[k] = input.data != nullptr ? load_as<T>(input.data, input.dtype, at.of[k + 1]) : input.constant;
  }
  store_as(operands.out, operands.out_dtype, at.of[0], evaluate(fn, values));
}

/// Writes `constant` where there is no source.
template <class Word>
__global__ void copy_kernel(char* out, const char* source, Word constant, int element_bytes,
                            const __grid_constant__ Offsets<2> offsets) {
  const int64_t i = thread_index();
  if (i >= offsets.count()) return;
  const auto at = offsets.at(i);
  if (source != nullptr) constant = word_at<const Word>(source, at.of[1], element_bytes);
  word_at<Word>(out, at.of[0], element_bytes) = constant;
}

/// A fill, or a copy between equal dtypes, in the widest words that the layout allows.
void copy_bits(const op::Map& map, const Launch& work, const LoopPlan& plan) {
  const Array& source = map.a.array;
  const Array& out = map.out;
  const auto size = static_cast<int>(element_size(out.dtype()));
  const int64_t width = widest_group(out.dtype(), [&](int64_t candidate) {
    return allows_groups(plan, 0, out, candidate) && (!source.defined() || allows_groups(plan, 1, source, candidate));
  });
  uint64_t bits = 0;
  with_compute_type(map.compute, [&]<class T>() { bits = element_bits(map.a.constant.to<T>(), out.dtype()); });
  const Offsets<2> offsets(in_groups(plan, width));
  with_word(width * size, [&]<class Word>() {
    Word constant{};
    for (int64_t i = 0; i < width; ++i) std::memcpy(reinterpret_cast<char*>(&constant) + i * size, &bits, size);
    launch_kernel(copy_kernel<Word>, grid_for(offsets.count()), work, out.data<char>(), source.data<char>(), constant,
                  size, offsets);
  });
}

}  // namespace

void run(const op::Map& args, const Launch& work) {
  const LoopPlan plan = plan_loops(args.arrays());
  if (args.fn == Fn::copy && (!args.a.array.defined() || args.a.array.dtype() == args.out.dtype())) {
    return copy_bits(args, work, plan);
  }
  const int64_t done = map_packed(args, work, plan);
  if (done == plan.numel) return;
  LoopPlan rest = plan;
  rest.numel -= done;
  rest.sizes[0] -= done;
  with_compute_type(args.compute, [&]<class T>() {
    launch_kernel(map_kernel<T>, grid_for(rest.numel), work, args.fn, MapOperands<T>(args, plan, done),
                  Offsets<max_operands + 1>(rest));
  });
}

}  // namespace tessera::detail::cuda
