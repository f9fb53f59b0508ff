#include "core/cuda/kernels.h"
#include "core/cuda/kernels/array_table.cuh"
#include "core/cuda/kernels/filter_layout.cuh"
#include "core/cuda/kernels/team.cuh"
#include "core/portable/update.h"

namespace tessera::detail::cuda {
namespace {

struct Parameter : UpdatedParameter {
  ChannelsLastFilter copy_layout;  ///< Unset where the copy is rows.
};

using ParameterTable = ArrayTable<Parameter>;

/// A launch of its own, so that all blocks of a parameter read the same step.
__global__ void advance_steps_kernel(const __grid_constant__ ParameterTable table, const bool* skip) {
  if (thread_index() < table.count && (skip == nullptr || !*skip)) ++*table.entries[thread_index()].step;
}

template <int Width, class T, class Rule>
__device__ __forceinline__ void update_vector(const Rule& rule, const Parameter& parameter, int64_t i) {
  auto* weights = static_cast<T*>(parameter.weight);
  auto* firsts = static_cast<T*>(parameter.first_moment);
  auto* seconds = static_cast<T*>(parameter.second_moment);
  const auto gradient = load<Width>(static_cast<const T*>(parameter.gradient) + i);
  auto weight = load<Width>(weights + i);
  auto first = load_or<Width>(firsts, i, T(0));
  auto second = load_or<Width>(seconds, i, T(0));
  for (int k = 0; k < Width; ++k) rule.apply(gradient[k], weight[k], first[k], second[k]);
  store(weights + i, weight);
  if (firsts != nullptr) store(firsts + i, first);
  if (seconds != nullptr) store(seconds + i, second);
  if (parameter.copy == nullptr) return;
  if (!parameter.copy_layout && parameter.copy_dtype == DType::f16) {
    store(static_cast<Half*>(parameter.copy) + i, weight);
  } else if (!parameter.copy_layout && parameter.copy_dtype == DType::bf16) {
    store(static_cast<BFloat16*>(parameter.copy) + i, weight);
  } else {
    // A filter is scattered, but only over one output channel's weights, so the cache merges the writes.
    for (int k = 0; k < Width; ++k) {
      const int64_t offset = parameter.copy_layout ? parameter.copy_layout.offset_of(i + k) : i + k;
      store_as(parameter.copy, parameter.copy_dtype, offset, weight[k]);
    }
  }
}

template <class Attributes, class T>
__global__ void __launch_bounds__(block_size) update_kernel(const __grid_constant__ ParameterTable table,
                                                            Attributes attributes, const double* lr, const bool* skip) {
  if (skip != nullptr && *skip) return;
  const auto chunk = table.chunk_of_block();
  const Parameter parameter = table.entries[chunk.entry];
  // Bias corrections are powers in double precision, too slow on most GPUs for every thread to repeat.
  using Rule = UpdateRule<Attributes, T>;
  __shared__ Rule shared_rule;
  if (threadIdx.x == 0) shared_rule = Rule(attributes, *lr, parameter);
  __syncthreads();
  const Rule rule = shared_rule;

  const bool aligned = is_aligned(parameter.gradient) && is_aligned(parameter.weight) &&
                       is_aligned(parameter.first_moment) && is_aligned(parameter.second_moment) &&
                       is_aligned(parameter.copy, vector_width<T> * sizeof(Half));
  for_each_in_chunk<vector_width<T>>(chunk.begin, chunk.end, aligned, [&](int64_t i, auto width) {
    update_vector<decltype(width)::value, T>(rule, parameter, i);
  });
}

template <class T, class Attributes>
void update_those_of_type(const Attributes& attributes, const op::UpdateOperands& operands, const Launch& work,
                          std::vector<Parameter> parameters) {
  std::erase_if(parameters, [](const Parameter& parameter) { return parameter.dtype != dtype_of<T>(); });
  const bool* skip = operands.skip.data<bool>();
  for (size_t first = 0; first < parameters.size(); first += ParameterTable::capacity) {
    const ParameterTable table(parameters, first);
    if (table.entries[0].step != nullptr) launch_kernel(advance_steps_kernel, grid_for(table.count), work, table, skip);
    if (table.chunks() == 0) continue;
    launch_kernel(update_kernel<Attributes, T>, {table.chunks()}, work, table, attributes, operands.lr.data<double>(),
                  skip);
  }
}

template <class Attributes>
void update(const Attributes& attributes, const op::UpdateOperands& operands, const Launch& work) {
  std::vector<Parameter> parameters;
  for (const UpdatedParameter& parameter : updated_parameters(operands)) {
    const Array& copy = operands.parameters[parameters.size()].copy;
    const bool is_filter = copy.defined() && !copy.is_contiguous();
    parameters.push_back({parameter, is_filter ? ChannelsLastFilter(copy) : ChannelsLastFilter()});
  }
  update_those_of_type<float>(attributes, operands, work, parameters);
  update_those_of_type<double>(attributes, operands, work, parameters);
}

struct MeasuredArray {
  int64_t size;
  const void* data;
  DType dtype;
};

using NormTable = ArrayTable<MeasuredArray>;

/// In double, where the square of any finite float is finite.
template <class T>
__device__ double sum_of_squares(const void* data, const NormTable::Chunk& chunk) {
  double sum = 0;
  for_each_in_chunk<vector_width<T>>(chunk.begin, chunk.end, is_aligned(data), [&](int64_t i, auto width) {
    constexpr int count = decltype(width)::value;
    const auto values = convert_each<double>(load<count>(static_cast<const T*>(data) + i));
    for (int k = 0; k < count; ++k) sum += values[k] * values[k];
  });
  return sum;
}

__global__ void chunk_squares_kernel(const __grid_constant__ NormTable table, double* of_chunk) {
  const auto chunk = table.chunk_of_block();
  const MeasuredArray array = table.entries[chunk.entry];
  double sum = 0;
  switch (array.dtype) {
#define TESSERA_CASE(id, Element, ...)                                                            \
  case DType::id:                                                                                 \
    if constexpr (is_floating_point(DType::id)) sum = sum_of_squares<Element>(array.data, chunk); \
    break;
    TESSERA_DTYPES(TESSERA_CASE)
#undef TESSERA_CASE
  }
  sum = combine_lanes<Fn::add>(sum, block_size);
  if (threadIdx.x == 0) of_chunk[blockIdx.x] = sum;
}

/// A block per array.
__global__ void array_squares_kernel(const __grid_constant__ NormTable table, const double* of_chunk, double* out) {
  double sum = 0;
  const int64_t end = table.first_chunks[blockIdx.x + 1];
  for (int64_t i = table.first_chunks[blockIdx.x] + threadIdx.x; i < end; i += block_size) sum += of_chunk[i];
  sum = combine_lanes<Fn::add>(sum, block_size);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

}  // namespace

void run(const op::SquaredNorms& args, const Launch& work) {
  std::vector<MeasuredArray> arrays;
  arrays.reserve(args.arrays.size());
  for (const Array& array : args.arrays) arrays.push_back({array.numel(), array.data(), array.dtype()});
  for (size_t first = 0; first < arrays.size(); first += NormTable::capacity) {
    const NormTable table(arrays, first);
    const Array of_chunk = scratch(work, {table.chunks()}, DType::f64);
    if (table.chunks() > 0) launch_kernel(chunk_squares_kernel, {table.chunks()}, work, table, of_chunk.data<double>());
    launch_kernel(array_squares_kernel, {table.count}, work, table, of_chunk.data<double>(),
                  args.out.data<double>() + first);
  }
}

void run(const op::SgdUpdate& args, const Launch& work) { update(args.rule, args.operands, work); }
void run(const op::AdamUpdate& args, const Launch& work) { update(args.rule, args.operands, work); }

}  // namespace tessera::detail::cuda
