// The fast path of op::Map: one kernel per function, computing in float on eight adjacent elements per thread. Dtypes
// are chosen at run time, once per eight elements, so casts, masks and mixed precision are as fast as the plain case.

#include "core/cuda/kernels/map.cuh"
#include "core/cuda/kernels/vector.cuh"
#include "core/portable/elementwise.h"

namespace tessera::detail::cuda {
namespace {

constexpr int width = 8;

using Input = MapOperands<float>::Input;
using Pack = Vector<float, width>;
/// Elements as they lie in memory, from the first word on.
using Bits = Vector<uint32_t, width>;

template <int Words>
__device__ __forceinline__ void fetch_words(Bits& bits, const void* address) {
  const Vector<uint32_t, Words> words = *static_cast<const Vector<uint32_t, Words>*>(address);
  for (int i = 0; i < Words; ++i) bits[i] = words[i];
}

/// Does not touch what it loads, so that the loads of all operands are in flight together.
__device__ __forceinline__ Bits fetch(const Input& input, int64_t offset) {
  Bits bits{};
  if (input.repeats || input.data == nullptr) return bits;
  if (input.dtype == DType::f32) {
    fetch_words<8>(bits, static_cast<const float*>(input.data) + offset);
  } else if (is_16_bit(input.dtype)) {
    fetch_words<4>(bits, static_cast<const uint16_t*>(input.data) + offset);
  } else {
    fetch_words<2>(bits, static_cast<const uint8_t*>(input.data) + offset);
  }
  return bits;
}

template <class T>
__device__ __forceinline__ Pack widen(const Bits& bits) {
  Pack values;
  for (int i = 0; i < width; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = __uint_as_float(bits[i]);
    } else if constexpr (std::is_same_v<T, uint8_t>) {
      values[i] = static_cast<uint8_t>(bits[i / 4] >> (i % 4 * 8));
    } else {
      T element;
      element.bits = static_cast<uint16_t>(bits[i / 2] >> (i % 2 * 16));
      values[i] = element;
    }
  }
  return values;
}

__device__ __forceinline__ Pack decode(const Input& input, int64_t offset, const Bits& bits) {
  if (input.data == nullptr) return repeated<width>(input.constant);
  if (input.repeats) return repeated<width>(load_as<float>(input.data, input.dtype, offset));
  if (input.dtype == DType::f32) return widen<float>(bits);
  if (input.dtype == DType::bf16) return widen<BFloat16>(bits);
  return input.dtype == DType::f16 ? widen<Half>(bits) : widen<uint8_t>(bits);
}

__device__ __forceinline__ void store_pack(void* data, DType dtype, int64_t offset, const Pack& values) {
  if (dtype == DType::f32) {
    store(static_cast<float*>(data) + offset, values);
  } else if (dtype == DType::bf16) {
    store(static_cast<BFloat16*>(data) + offset, values);
  } else if (dtype == DType::f16) {
    store(static_cast<Half*>(data) + offset, values);
  } else {
    store(static_cast<bool*>(data) + offset, values);
  }
}

template <Fn Function, int Operands>
__global__ void packed_kernel(MapOperands<float> operands, const __grid_constant__ Offsets<Operands + 1> offsets) {
  const int64_t i = thread_index();
  if (i >= offsets.count()) return;
  const auto at = offsets.at(i);
  Bits bits[Operands];
#pragma unroll
  for (int k = 0; k < Operands; ++k) bits[k] = fetch(operands.inputs[k], at.of[k + 1]);
  Pack x[op::Map::max_operands] = {};
#pragma unroll
  for (int k = 0; k < Operands; ++k) x[k] = decode(operands.inputs[k], at.of[k + 1], bits[k]);
  Pack result;
#pragma unroll
  for (int j = 0; j < width; ++j) result[j] = Elementwise<Function>::apply(x[0][j], x[1][j], x[2][j], x[3][j]);
  store_pack(operands.out, operands.out_dtype, at.of[0], result);
}

template <Fn Function, int Operands>
void launch_packed(const Launch& work, const MapOperands<float>& operands, const LoopPlan& packs) {
  launch_kernel(packed_kernel<Function, Operands>, grid_for(packs.numel), work, operands, Offsets<Operands + 1>(packs));
}

/// The dtypes that `fetch`, `decode` and `store_pack` choose among. Any other takes the general kernel.
bool has_packed_form(DType dtype) {
  return dtype == DType::f32 || is_16_bit(dtype) || dtype == DType::u8 || dtype == DType::boolean;
}

bool is_packable(const op::Map& map, const LoopPlan& plan) {
  const Array& out = map.out;
  if (!has_packed_form(out.dtype()) || out.dtype() == DType::u8 || !allows_groups(plan, 0, out, width)) return false;
  for (int i = 0; i < info(map.fn).operands; ++i) {
    const Array& input = map.operands()[i]->array;
    const int array = i + 1;
    if (plan.strides[array][0] == 0) continue;
    if (!has_packed_form(input.dtype()) || !allows_groups(plan, array, input, width)) return false;
  }
  // Bytes are cast by way of i64, which gives the same as by way of float.
  return map.compute == DType::f32 || (map.fn == Fn::copy && element_size(map.a.array.dtype()) == 1);
}

}  // namespace

int64_t map_packed(const op::Map& map, const Launch& work, const LoopPlan& plan) {
  // A remainder costs a second launch, which only a long array repays.
  constexpr int64_t long_array = 1 << 16;
  LoopPlan whole = plan;
  if (plan.rank == 1 && plan.numel >= long_array) whole.sizes[0] = whole.numel = plan.numel - plan.numel % width;
  if (!is_packable(map, whole)) return 0;

  const MapOperands<float> operands(map, whole);
  const LoopPlan packs = in_groups(whole, width);
  switch (map.fn) {
#define TESSERA_CASE(name, count, domain, expression)      \
  case Fn::name:                                           \
    launch_packed<Fn::name, count>(work, operands, packs); \
    break;
    TESSERA_ELEMENTWISE_FUNCTIONS(TESSERA_CASE)
#undef TESSERA_CASE
  }
  return whole.numel;
}

}  // namespace tessera::detail::cuda
