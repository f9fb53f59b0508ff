#pragma once

#include "core/cuda/kernels/offsets.cuh"

namespace tessera::detail::cuda {

/// Where the elements of a filter [O, C, KH, KW], numbered in row-major order, lie when it is channels-last. The filter
/// has at most `narrow_limit` elements.
class ChannelsLastFilter {
 public:
  ChannelsLastFilter() = default;
  explicit ChannelsLastFilter(const Array& filter)
      : channels_(static_cast<uint32_t>(filter.size(1))),
        taps_(static_cast<uint32_t>(filter.size(2) * filter.size(3))),
        by_channels_(channels_),
        by_taps_(taps_) {}

  /// False for a default-constructed one.
  __device__ explicit operator bool() const { return taps_ != 0; }

  __device__ __forceinline__ int64_t offset_of(int64_t element) const {
    auto number = static_cast<uint32_t>(element);
    const uint32_t tap = by_taps_.split(number);
    const uint32_t channel = by_channels_.split(number);
    return (number * taps_ + tap) * channels_ + channel;
  }

 private:
  uint32_t channels_ = 0;
  uint32_t taps_ = 0;
  Divisor by_channels_;
  Divisor by_taps_;
};

}  // namespace tessera::detail::cuda
