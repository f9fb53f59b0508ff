#include "core/cuda/kernels.h"
#include "core/cuda/kernels/array_table.cuh"
#include "core/cuda/kernels/filter_layout.cuh"
#include "core/graph/fusions/copy_filters.h"
#include "core/portable/element.h"

namespace tessera::detail::cuda {
namespace {

struct FilterCopy {
  int64_t size;
  const void* source;
  float* target;
  ChannelsLastFilter layout;
  DType dtype;
};

using CopyTable = ArrayTable<FilterCopy>;

/// Writes are coalesced. Reads are scattered over one output channel's weights, which the cache holds.
__global__ void copy_filters_kernel(const __grid_constant__ CopyTable table) {
  const auto chunk = table.chunk_of_block();
  const FilterCopy copy = table.entries[chunk.entry];
  for (int64_t i = chunk.begin + threadIdx.x; i < chunk.end; i += block_size) {
    copy.target[i] = load_as<float>(copy.source, copy.dtype, copy.layout.offset_of(i));
  }
}

bool try_run(const op::CopyFilters& args, const Launch& work) {
  std::vector<FilterCopy> copies;
  for (const op::CopyFilters::Copy& copy : args.copies) {
    const Array& source = copy.filter;
    if (source.numel() > narrow_limit) return false;
    copies.push_back(
        {source.numel(), source.data(), copy.rows.data<float>(), ChannelsLastFilter(source), source.dtype()});
  }
  for (size_t first = 0; first < copies.size(); first += CopyTable::capacity) {
    const CopyTable table(copies, first);
    launch_kernel(copy_filters_kernel, {table.chunks()}, work, table);
  }
  return true;
}

const FusedKernel<op::CopyFilters, try_run> fused_copy_filters(kernels());

}  // namespace

}  // namespace tessera::detail::cuda
