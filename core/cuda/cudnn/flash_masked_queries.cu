#include "core/cuda/cudnn/flash_steps.h"
#include "core/cuda/kernels/team.cuh"
#include "core/portable/element_types.h"

namespace tessera::detail::cuda {
namespace {

/// The rows of an array [B, H, L, columns], numbered in that order.
template <class T>
struct QueryRows {
  QueryRows(const Array& array)
      : data(array.data<T>()),
        heads(array.size(1)),
        queries(array.size(2)),
        columns(array.size(3)),
        sample_stride(array.stride(0)),
        head_stride(array.stride(1)),
        query_stride(array.stride(2)) {}

  __device__ T* operator[](int64_t row) const {
    const int64_t head = row / queries;
    return data + head / heads * sample_stride + head % heads * head_stride + row % queries * query_stride;
  }

  T* data;
  int64_t heads;
  int64_t queries;
  int64_t columns;
  int64_t sample_stride;
  int64_t head_stride;
  int64_t query_stride;
};

/// A warp takes a query. Each lane stops at the first key that it finds visible, so most read one value.
template <class T>
__global__ void clear_masked_queries_kernel(int64_t rows, bool causal, QueryRows<const T> mask, QueryRows<T> out,
                                            float* logsumexp) {
  const int64_t row = thread_index() / warp_size;
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  float sees = 0;
  if (row < rows) {
    const int64_t query = row % mask.queries;
    const int64_t keys = causal && query < mask.columns ? query + 1 : mask.columns;
    const T* added = mask[row];
    for (int64_t key = lane; key < keys && sees == 0; key += warp_size) {
      sees = convert<float>(added[key]) == -INFINITY ? 0.0F : 1.0F;
    }
  }
  if (combine_lanes<Fn::maximum>(sees, warp_size) != 0 || row >= rows) return;
  for (int64_t column = lane; column < out.columns; column += warp_size) out[row][column] = convert<T>(0.0F);
  if (lane == 0) logsumexp[row] = 0;
}

template <class T>
void clear_masked_queries_as(const Launch& work, const FlashProblem& problem) {
  const Array& out = problem.arrays[flash_out];
  const Array& mask = problem.arrays[flash_mask];
  const Array& logsumexp = problem.arrays[flash_logsumexp];
  launch_kernel(clear_masked_queries_kernel<T>, grid_for(logsumexp.numel() * warp_size), work, logsumexp.numel(),
                problem.rule.causal, mask.expand({out.size(0), out.size(1), out.size(2), mask.size(3)}), out,
                logsumexp.data<float>());
}

}  // namespace

void clear_masked_queries(const Launch& work, const FlashProblem& problem) {
  with_element_if<is_16_bit>(problem.arrays[flash_out].dtype(),
                             [&]<class T>() { clear_masked_queries_as<T>(work, problem); });
}

}  // namespace tessera::detail::cuda
