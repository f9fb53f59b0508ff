#include <cub/device/device_radix_sort.cuh>

#include "core/cuda/kernels/launch_kernel.cuh"
#include "core/cuda/kernels/sort.cuh"

namespace tessera::detail::cuda {

Pairs::Pairs(const Launch& work, int64_t count)
    : keys(scratch(work, {count}, DType::i64)), values(scratch(work, {count}, DType::i64)) {}

void Pairs::sort(const Launch& work, int bits) {
  const int64_t count = keys.numel();
  const Pairs spare(work, count);
  cub::DoubleBuffer<uint64_t> key_buffers(key_data(), spare.key_data());
  cub::DoubleBuffer<int64_t> value_buffers(value_data(), spare.value_data());
  size_t bytes = 0;
  const auto call = [&](void* workspace) {
    check(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, key_buffers, value_buffers, count, 0, bits, stream_of(work)),
        "radix sort");
  };
  call(nullptr);  // Only asks for the size.
  call(scratch(work, {static_cast<int64_t>(bytes)}, DType::u8).data());
  if (key_buffers.Current() != key_data()) keys = spare.keys;
  if (value_buffers.Current() != value_data()) values = spare.values;
}

}  // namespace tessera::detail::cuda
