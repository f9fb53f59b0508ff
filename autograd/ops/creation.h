#pragma once

#include <initializer_list>
#include <vector>

#include "../../core/random.h"
#include "../tensor.h"

namespace tessera {

/// Returns an uninitialised tensor.
Tensor empty(const Shape& shape, const TensorOptions& options = {});
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
Tensor full(const Shape& shape, Scalar value, const TensorOptions& options = {});
Tensor eye(int64_t size, const TensorOptions& options = {});
Tensor arange(Scalar end, const TensorOptions& options = {});
Tensor arange(Scalar start, Scalar end, const TensorOptions& options = {});
Tensor arange(Scalar start, Scalar end, Scalar step, const TensorOptions& options = {});

// These return contiguous tensors with the shape, dtype and device of `other`.
Tensor empty_like(const Tensor& other);
Tensor zeros_like(const Tensor& other);
Tensor ones_like(const Tensor& other);
Tensor full_like(const Tensor& other, Scalar value);

/// Draws from the uniform distribution on [0, 1).
Tensor rand(const Shape& shape, const TensorOptions& options = {}, Generator& generator = default_generator());
Tensor randn(const Shape& shape, const TensorOptions& options = {}, Generator& generator = default_generator());
/// Draws integers uniformly from [low, high).
Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options = {},
               Generator& generator = default_generator());
Tensor randperm(int64_t count, const TensorOptions& options = {}, Generator& generator = default_generator());

// Use these for noise inside a model. Dimension 0 is the batch. Under a SamplePositionGuard, a sample's values depend
// only on the seed, the module, its call number, the step and the sample's index in the global batch.
Tensor rand_per_sample(const Shape& shape, const TensorOptions& options = {});
Tensor randn_per_sample(const Shape& shape, const TensorOptions& options = {});

struct BlobOptions {
  DType dtype = DType::f32;
  Device device{};
  std::optional<Shape> strides{};  ///< In elements. The default is row-major.
  /// Called when the last tensor that uses the memory is destroyed. A GPU may still have work queued on it then.
  std::function<void()> on_release{};
};

/// Wraps the caller's memory in a tensor, without copying. The memory must outlive the tensor and its views.
Tensor from_blob(void* data, const Shape& shape, const BlobOptions& options = {});

namespace detail {
Tensor from_host(const void* values, size_t count, DType dtype, const Shape& shape, const TensorOptions& options);
}  // namespace detail

/// Copies row-major values into a new tensor. The dtype matches T unless `options` sets one.
template <class T>
Tensor from_vector(const std::vector<T>& values, const Shape& shape, const TensorOptions& options = {}) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<uint8_t> bytes(values.begin(), values.end());
    return detail::from_host(bytes.data(), bytes.size(), DType::boolean, shape, options);
  } else {
    return detail::from_host(values.data(), values.size(), detail::dtype_of<T>(), shape, options);
  }
}

template <class T>
Tensor from_vector(const std::vector<T>& values) {
  return from_vector(values, {static_cast<int64_t>(values.size())});
}

namespace detail {

template <class T>
Tensor from_literal(const std::vector<T>& values, const Shape& shape, TensorOptions options) {
  if (!options.dtype && !std::is_same_v<T, bool>) options.dtype = std::is_integral_v<T> ? DType::i64 : DType::f32;
  return from_vector(values, shape, options);
}

[[noreturn]] void throw_ragged_rows(size_t first, size_t other);

}  // namespace detail

/// Creates a tensor from a literal. As in PyTorch, `tensor({1.0, 2.0})` is f32 and `tensor({1, 2})` is i64.
template <class T>
  requires std::is_arithmetic_v<T>
Tensor tensor(std::initializer_list<T> values, const TensorOptions& options = {}) {
  return detail::from_literal<T>(values, {static_cast<int64_t>(values.size())}, options);
}

template <class T>
Tensor tensor(std::initializer_list<std::initializer_list<T>> rows, const TensorOptions& options = {}) {
  const size_t width = rows.size() == 0 ? 0 : rows.begin()->size();
  std::vector<T> values;
  for (const auto& row : rows) {
    if (row.size() != width) detail::throw_ragged_rows(width, row.size());
    values.insert(values.end(), row);
  }
  return detail::from_literal(values, {static_cast<int64_t>(rows.size()), static_cast<int64_t>(width)}, options);
}

}  // namespace tessera
