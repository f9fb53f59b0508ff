#include "core/cpu/kernels/update.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>
#include <vector>

#include "core/cpu/kernels.h"
#include "core/cpu/parallel.h"
#include "core/cpu/simd_wide.h"
#include "core/portable/element_types.h"

namespace tessera::detail::cpu {
namespace {

constexpr int64_t chunk_size = 1 << 13;
/// New weights are copied this many at a time, so that the memory system keeps fetching the next ones meanwhile.
constexpr int64_t piece_size = 256;

/// A part of one of several arrays. Threads share a list of chunks evenly, however uneven the arrays are.
struct Chunk {
  size_t array;
  int64_t begin;
  int64_t count;
};

void add_chunks(std::vector<Chunk>& chunks, size_t array, int64_t size) {
  for (int64_t begin = 0; begin < size; begin += chunk_size) {
    chunks.push_back({array, begin, std::min(chunk_size, size - begin)});
  }
}

template <class Body>
void for_each_chunk(const std::vector<Chunk>& chunks, const Body& body) {
  parallel_for(static_cast<int64_t>(chunks.size()), 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i, chunks[i]);
  });
}

template <class T>
double sum_of_squares(const T* values, int64_t count) {
  constexpr int64_t partials = 32;
  std::array<double, partials> sums{};
  const auto add = [&](int64_t first, int64_t width) {
    for (int64_t lane = 0; lane < width; ++lane) {
      const auto value = convert<double>(values[first + lane]);
      sums[lane] += value * value;
    }
  };
  const int64_t whole = count - count % partials;
  for (int64_t first = 0; first < whole; first += partials) add(first, partials);
  add(whole, count - whole);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <int Moments, class Rule, class T>
void apply_rule(const Rule rule, const UpdatedParameter& parameter, const T* gradient, int64_t begin, int64_t count) {
  T* weights = static_cast<T*>(parameter.weight) + begin;
  T* firsts = Moments > 0 ? static_cast<T*>(parameter.first_moment) + begin : nullptr;
  T* seconds = Moments > 1 ? static_cast<T*>(parameter.second_moment) + begin : nullptr;
  for (int64_t i = 0; i < count; ++i) {
    T weight = weights[i];
    T first = Moments > 0 ? firsts[i] : 0;
    T second = Moments > 1 ? seconds[i] : 0;
    rule.apply(gradient[i], weight, first, second);
    weights[i] = weight;
    if constexpr (Moments > 0) firsts[i] = first;
    if constexpr (Moments > 1) seconds[i] = second;
  }
}

template <class Copy, class T>
void copy_weights(const UpdatedParameter& parameter, int64_t begin, int64_t end) {
  const auto* weights = static_cast<const T*>(parameter.weight);
  auto* copies = static_cast<Copy*>(parameter.copy);
  if constexpr (std::is_same_v<T, float>) {
    copy_row(copies + begin, weights + begin, end - begin);
  } else {
    for (int64_t i = begin; i < end; ++i) copies[i] = convert<Copy>(weights[i]);
  }
}

template <class T, class Attributes>
RangeUpdate range_update_as(const Attributes& attributes, double lr, const UpdatedParameter& parameter) {
  return [rule = UpdateRule<Attributes, T>(attributes, lr, parameter), parameter](const void* values, int64_t begin,
                                                                                  int64_t count) {
    const auto* gradient = static_cast<const T*>(values);
    if constexpr (std::is_same_v<Attributes, op::AdamRule>) {
      apply_rule<2>(rule, parameter, gradient, begin, count);
    } else if (parameter.first_moment != nullptr) {
      apply_rule<1>(rule, parameter, gradient, begin, count);
    } else {
      apply_rule<0>(rule, parameter, gradient, begin, count);
    }
    if (parameter.copy == nullptr) return;
    with_element_if<is_low_precision>(parameter.copy_dtype,
                                      [&]<class Copy>() { copy_weights<Copy, T>(parameter, begin, begin + count); });
  };
}

template <class Attributes>
void update(const Attributes& attributes, const op::UpdateOperands& operands) {
  const Array& skip = operands.skip;
  if (skip.defined() && *skip.data<bool>()) return;
  const double lr = *operands.lr.data<double>();
  const std::vector<UpdatedParameter> parameters = updated_parameters(operands);
  std::vector<RangeUpdate> updates;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].step != nullptr) ++*parameters[i].step;
    updates.push_back(range_update(attributes, lr, parameters[i]));
    add_chunks(chunks, i, parameters[i].size);
  }
  for_each_chunk(chunks, [&](int64_t /*number*/, const Chunk& chunk) {
    const UpdatedParameter& parameter = parameters[chunk.array];
    const auto* gradient = static_cast<const std::byte*>(parameter.gradient);
    const int64_t end = chunk.begin + chunk.count;
    const int64_t piece = parameter.copy == nullptr ? chunk_size : piece_size;
    for (int64_t begin = chunk.begin; begin < end; begin += piece) {
      updates[chunk.array](gradient + begin * element_size(parameter.dtype), begin, std::min(piece, end - begin));
    }
  });
}

}  // namespace

template <class Attributes>
RangeUpdate range_update(const Attributes& attributes, double lr, const UpdatedParameter& parameter) {
  return parameter.dtype == DType::f64 ? range_update_as<double>(attributes, lr, parameter)
                                       : range_update_as<float>(attributes, lr, parameter);
}

template RangeUpdate range_update(const op::SgdRule&, double, const UpdatedParameter&);
template RangeUpdate range_update(const op::AdamRule&, double, const UpdatedParameter&);

void run(const op::SquaredNorms& args, const Launch& /*work*/) {
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < args.arrays.size(); ++i) add_chunks(chunks, i, args.arrays[i].numel());
  std::vector<double> sums(chunks.size());
  for_each_chunk(chunks, [&](int64_t number, const Chunk& chunk) {
    const Array& array = args.arrays[chunk.array];
    with_floating_element(
        array.dtype(), [&]<class T>() { sums[number] = sum_of_squares(array.data<T>() + chunk.begin, chunk.count); });
  });
  auto* out = args.out.data<double>();
  std::fill_n(out, args.arrays.size(), 0.0);
  for (size_t i = 0; i < chunks.size(); ++i) out[chunks[i].array] += sums[i];
}

void run(const op::SgdUpdate& args, const Launch& /*work*/) { update(args.rule, args.operands); }
void run(const op::AdamUpdate& args, const Launch& /*work*/) { update(args.rule, args.operands); }

}  // namespace tessera::detail::cpu
