#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/array/loop_plan.h"
#include "core/cuda/kernels/launch_kernel.cuh"

// From a thread's number to the elements it works on. A GPU has no integer divider and emulates 64-bit products, so
// these take a 32-bit path whenever the numbers fit; all threads of a launch take the same one.
namespace tessera::detail::cuda {

inline constexpr int64_t narrow_limit = std::numeric_limits<int32_t>::max();

/// Division by a constant as a multiplication and a shift (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value) {
    if (value > narrow_limit) return;
    while ((int64_t{1} << shift_) < value) ++shift_;
    magic_ = static_cast<uint32_t>((((int64_t{1} << shift_) - value) << 32) / value + 1);
  }

  /// Returns the remainder and leaves the quotient in `number`. Neither number exceeds `narrow_limit`.
  __device__ __forceinline__ uint32_t split(uint32_t& number) const {
    const uint32_t quotient = (__umulhi(number, magic_) + number) >> shift_;
    const uint32_t remainder = number - quotient * static_cast<uint32_t>(value_);
    number = quotient;
    return remainder;
  }

  __device__ __forceinline__ int64_t split(int64_t& number) const {
    const int64_t quotient = number / value_;
    const int64_t remainder = number - quotient * value_;
    number = quotient;
    return remainder;
  }

 private:
  int64_t value_ = 1;
  uint32_t magic_ = 1;
  uint32_t shift_ = 0;
};

inline int64_t last_offset(const LoopPlan& plan, int array) {
  int64_t offset = 0;
  for (int loop = 0; loop < plan.rank; ++loop) offset += (plan.sizes[loop] - 1) * plan.strides[array][loop];
  return offset;
}

/// Where element number i of a plan lies in each of its first `Arrays` arrays.
template <int Arrays>
class Offsets {
 public:
  struct Result {
    int64_t of[Arrays];
  };

  explicit Offsets(const LoopPlan& plan) : count_(plan.numel), rank_(plan.rank), narrow_(plan.numel <= narrow_limit) {
    for (int loop = 0; loop < rank_; ++loop) sizes_[loop] = Divisor(plan.sizes[loop]);
    for (int array = 0; array < Arrays; ++array) {
      for (int loop = 0; loop < rank_; ++loop) strides_[loop][array] = plan.strides[array][loop];
      narrow_ = narrow_ && last_offset(plan, array) <= narrow_limit;
    }
  }

  __host__ __device__ int64_t count() const { return count_; }

  __device__ __forceinline__ Result at(int64_t i) const {
    return narrow_ ? locate(static_cast<uint32_t>(i)) : locate(i);
  }

 private:
  template <class Index>
  __device__ __forceinline__ Result locate(Index number) const {
    Index offsets[Arrays] = {};
    int loop = 0;
#pragma unroll 1
    for (; loop + 1 < rank_; ++loop) {
      const Index position = sizes_[loop].split(number);
      for (int array = 0; array < Arrays; ++array)
        offsets[array] += position * static_cast<Index>(strides_[loop][array]);
    }
    Result result;
    for (int array = 0; array < Arrays; ++array) {
      result.of[array] = offsets[array] + number * static_cast<Index>(strides_[loop][array]);
    }
    return result;
  }

  int64_t count_;
  int rank_;
  bool narrow_;
  Divisor sizes_[Shape::max_rank];
  int64_t strides_[Shape::max_rank][Arrays] = {};
};

struct Pixel {
  int64_t n, c, row, column;
};

/// Numbers the elements of an [N, C, H, W] shape, with either the channel or the column varying fastest.
class Pixels {
 public:
  Pixels(const Shape& shape, bool channels_last)
      : count_(shape.numel()),
        channels_(shape[1]),
        height_(shape[2]),
        width_(shape[3]),
        channels_last_(channels_last) {}

  __host__ __device__ int64_t count() const { return count_; }

  __device__ __forceinline__ Pixel at(int64_t i) const {
    return count_ <= narrow_limit ? locate(static_cast<uint32_t>(i)) : locate(i);
  }

 private:
  template <class Index>
  __device__ __forceinline__ Pixel locate(Index number) const {
    Pixel pixel{};
    if (channels_last_) pixel.c = channels_.split(number);
    pixel.column = width_.split(number);
    pixel.row = height_.split(number);
    if (!channels_last_) pixel.c = channels_.split(number);
    pixel.n = number;
    return pixel;
  }

  int64_t count_;
  Divisor channels_;
  Divisor height_;
  Divisor width_;
  bool channels_last_;
};

/// The groups of `width` channels of channels-last images, in memory order; `c` counts groups.
inline Pixels channel_vectors(const Array& images, int width) {
  return {{images.size(0), images.size(1) / width, images.size(2), images.size(3)}, true};
}

}  // namespace tessera::detail::cuda
