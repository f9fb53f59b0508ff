#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/array/loop_plan.h"
#include "core/cuda/kernels/launch_kernel.cuh"
#include "core/portable/element_types.h"

// Memory-bound kernels reach full bandwidth only when each thread moves 16 bytes per instruction.
namespace tessera::detail::cuda {

inline constexpr int vector_bytes = 16;

template <class T>
inline constexpr int vector_width = vector_bytes / static_cast<int>(sizeof(T));

template <class T, int Width>
struct alignas(std::min<size_t>(sizeof(T) * Width, vector_bytes)) Vector {
  T element[Width];

  __device__ __forceinline__ T& operator[](int i) { return element[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return element[i]; }
};

template <class To, class From, int Width>
__device__ __forceinline__ Vector<To, Width> convert_each(const Vector<From, Width>& values) {
  Vector<To, Width> result;
  for (int i = 0; i < Width; ++i) result[i] = convert<To>(values[i]);
  return result;
}

/// The values that an array of T would hold, had they been stored there.
template <class T, class A, int Width>
__device__ __forceinline__ Vector<A, Width> rounded_to(const Vector<A, Width>& values) {
  return convert_each<A>(convert_each<T>(values));
}

template <int Width, class T>
__device__ __forceinline__ Vector<T, Width> repeated(T value) {
  Vector<T, Width> result;
  for (int i = 0; i < Width; ++i) result[i] = value;
  return result;
}

/// Reads adjacent floating elements, widened for arithmetic.
template <int Width, class T>
__device__ __forceinline__ Vector<Wide<T>, Width> load(const T* address) {
  const Vector<T, Width> stored = *reinterpret_cast<const Vector<T, Width>*>(address);
  return convert_each<Wide<T>>(stored);
}

/// For an optional array.
template <int Width, class A>
__device__ __forceinline__ Vector<A, Width> load_or(const A* data, int64_t offset, A absent) {
  return data != nullptr ? load<Width>(data + offset) : repeated<Width>(absent);
}

template <class T, class A, int Width>
__device__ __forceinline__ void store(T* address, const Vector<A, Width>& values) {
  *reinterpret_cast<Vector<T, Width>*>(address) = convert_each<T>(values);
}

__host__ __device__ inline bool is_aligned(const void* address, int64_t bytes = vector_bytes) {
  return (reinterpret_cast<uintptr_t>(address) & static_cast<uintptr_t>(bytes - 1)) == 0;
}

/// Calls `body.template operator()<T, Width>()` for a floating dtype. The width is a whole vector if that divides
/// `row_length` and all arrays of the launch that have such rows are aligned for it, and otherwise 1.
template <class Body>
void with_vectors(DType dtype, int64_t row_length, std::initializer_list<void*> arrays, const Body& body) {
  const bool aligned = std::all_of(arrays.begin(), arrays.end(), [](const void* data) { return is_aligned(data); });
  with_floating_element(dtype, [&]<class T>() {
    if (aligned && row_length % vector_width<T> == 0) {
      body.template operator()<T, vector_width<T>>();
    } else {
      body.template operator()<T, 1>();
    }
  });
}

/// Whether one array of a plan can be accessed in aligned groups of `width` elements of the innermost loop.
inline bool allows_groups(const LoopPlan& plan, int array, const Array& memory, int64_t width) {
  const auto size = static_cast<int64_t>(element_size(memory.dtype()));
  const int64_t alignment = std::min<int64_t>(width * size, vector_bytes);
  const int64_t* strides = plan.strides[array];
  return strides[0] == 1 && plan.sizes[0] % width == 0 && is_aligned(memory.data(), alignment) &&
         std::all_of(strides + 1, strides + plan.rank, [&](int64_t stride) { return stride * size % alignment == 0; });
}

/// The plan that visits the first of every `width` elements of the innermost loop.
inline LoopPlan in_groups(LoopPlan plan, int64_t width) {
  plan.numel /= width;
  plan.sizes[0] /= width;
  for (auto& strides : plan.strides) strides[0] *= width;
  return plan;
}

/// For kernels that only move data: calls `body.template operator()<Word>()` with a type of `bytes` (1 to 16) bytes.
template <class Body>
void with_word(int64_t bytes, const Body& body) {
  switch (bytes) {
    case 16:
      return body.template operator()<Vector<uint64_t, 2>>();
    case 8:
      return body.template operator()<uint64_t>();
    case 4:
      return body.template operator()<uint32_t>();
    case 2:
      return body.template operator()<uint16_t>();
    default:
      return body.template operator()<uint8_t>();
  }
}

/// The most elements, up to a vector, for which `fits(width)` holds; at least 1.
template <class Fits>
int64_t widest_group(DType dtype, const Fits& fits) {
  auto width = static_cast<int64_t>(vector_bytes / element_size(dtype));
  while (width > 1 && !fits(width)) width /= 2;
  return width;
}

/// The word that starts at an element of a byte array.
template <class Word, class Byte>
__device__ __forceinline__ Word& word_at(Byte* data, int64_t offset, int element_bytes) {
  return *reinterpret_cast<Word*>(data + offset * element_bytes);
}

}  // namespace tessera::detail::cuda
