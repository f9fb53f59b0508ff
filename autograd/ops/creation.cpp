#include "autograd/ops/creation.h"

#include <algorithm>
#include <cmath>

#include "autograd/engine/sequence_split.h"
#include "autograd/ops/support.h"
#include "autograd/parameter/shard.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "core/dispatch/replica.h"
#include "core/graph/recording.h"

namespace tessera {

using namespace detail;

namespace {

using Distribution = op::Random::Distribution;

Array allocate(std::string_view op, const Shape& shape, const TensorOptions& options, DType usual = DType::f32) {
  const DType dtype = options.dtype.value_or(usual);
  check_shape(op, shape, dtype);
  return Array::empty(shape, dtype, options.device);
}

Array allocate_floating(std::string_view op, const Shape& shape, const TensorOptions& options) {
  if (options.dtype && !is_floating_point(*options.dtype)) {
    fail("{}: {} is not a floating type; use randint for integers", op, *options.dtype);
  }
  return allocate(op, shape, options);
}

Tensor finish(Array array, const TensorOptions& options) {
  return wrap(std::move(array)).requires_grad_(options.requires_grad);
}

Tensor drawn(const Array& out, op::Random how, const TensorOptions& options, Generator& generator) {
  how.key = draw_key([&] { return next_key(generator); });
  fill_random(out, how);
  return finish(out, options);
}

Tensor drawn_per_sample(std::string_view op, Distribution distribution, const Shape& shape,
                        const TensorOptions& options) {
  const Array out = allocate_floating(op, shape, options);
  fill_per_sample(out, {.distribution = distribution});
  return finish(out, options);
}

void require_holds(std::string_view op, DType dtype, int64_t lowest, int64_t highest) {
  if (!is_floating_point(dtype) && !(holds_integer(dtype, lowest) && holds_integer(dtype, highest))) {
    fail("{}: {} cannot hold the values from {} to {}", op, dtype, lowest, highest);
  }
}

int64_t range_length(Scalar start, Scalar end, Scalar step, bool integral) {
  const long double span = end.to<long double>() - start.to<long double>();
  const long double steps =
      integral ? span / step.to<long double>() : (end.to<double>() - start.to<double>()) / step.to<double>();
  if (!(steps >= 0 && steps < 0x1p62L)) {
    fail("arange: steps of {} do not lead from {} to {}", step.to<double>(), start.to<double>(), end.to<double>());
  }
  return static_cast<int64_t>(std::ceil(steps));
}

/// Gives a context rank its tokens' part of the draw that one rank would make. `by_sample` has a row for each sample.
void fill_own_tokens(const Array& by_sample, op::Random how, int64_t first_sample, int64_t token_stride) {
  const SequenceSplit& split = sequence_split();
  const int64_t samples = by_sample.size(0);
  const Shape shape{samples, by_sample.numel() / (samples * split.count * token_stride), split.count, token_stride};
  constexpr int token_dim = 2;
  how.index_strides = contiguous_strides(with_size(shape, token_dim, split.whole));
  how.first_index += first_sample * how.index_strides[0] + split.first * token_stride;
  const Array by_token = reshape(by_sample, shape);
  fill_random(by_token, how);
  if (split.checker != nullptr) split.checker->mark(by_token, token_dim);
}

}  // namespace

void detail::fill_per_sample(const Array& out, op::Random how, bool is_weight, bool ends_in_features) {
  RandomState& random = context().random;
  if (random.position && random.position->first_sample == 0 && out.numel() > 0) note_draw_at_first_sample();
  how.key = draw_key([&] { return random.next_sample_key(current_scope()); });
  Array by_sample = out;
  if (out.rank() > 0 && random.position) {
    // The batch's dimension may have been flattened together with the next.
    const int64_t samples = replica_state().micro_batch_size;
    if (samples > 0 && out.size(0) > samples && out.size(0) % samples == 0) {
      by_sample = reshape(out, {samples, out.numel() / samples});
    }
    if (!is_weight && out.numel() > 0) {
      if (const auto stride = token_stride_of_draw(out.shape(), out.size(0) / by_sample.size(0), ends_in_features)) {
        return fill_own_tokens(by_sample, how, random.position->first_sample, *stride);
      }
    }
    how.first_index += random.position->first_sample * with_erased(by_sample.shape(), 0).numel();
  } else if (out.rank() > 0 && !is_weight) {
    how.first_index += elements_of_earlier_ranks(current_scope(), out.size(0), out.numel());
  }
  fill_random(by_sample, how);
}

Tensor detail::from_host(const void* values, size_t count, DType dtype, const Shape& shape,
                         const TensorOptions& options) {
  check_shape("from_vector", shape, dtype);
  if (static_cast<int64_t>(count) != shape.numel()) {
    fail("from_vector: {} values do not fill shape {}, which has {}", count, shape, shape.numel());
  }
  const Array out = allocate("from_vector", shape, options, dtype);
  copy_into(out, Array::borrow(values, shape, dtype));
  return finish(out, options);
}

Tensor from_blob(void* data, const Shape& shape, const BlobOptions& options) {
  graphs::refuse("from_blob", "a replay would keep this pointer; make the tensor outside, and capture or pass it");
  check_shape("from_blob", shape, options.dtype);
  const Shape strides = options.strides.value_or(contiguous_strides(shape));
  if (strides.size() != shape.size() || std::any_of(strides.begin(), strides.end(), [](int64_t s) { return s < 0; })) {
    fail("from_blob: strides {} do not fit shape {}; give one for each dimension, none negative", strides, shape);
  }
  const size_t element = element_size(options.dtype);
  if (shape.numel() > 0 && (data == nullptr || reinterpret_cast<uintptr_t>(data) % element != 0)) {
    fail("from_blob: the pointer is {}; it must be a non-null multiple of {} for {}", data, element, options.dtype);
  }
  std::shared_ptr<void> owner;
  if (options.on_release) owner = std::shared_ptr<void>(data, [release = options.on_release](void*) { release(); });
  const size_t bytes = shape.numel() == 0 ? 0 : extent_of(shape, strides) * element;
  return wrap(
      {std::make_shared<Storage>(data, bytes, options.device, std::move(owner)), options.dtype, shape, strides});
}

void* Tensor::data_ptr() const {
  graphs::refuse("data_ptr", "a replay would not repeat what is done with the pointer; use custom_launch");
  const Array& array = expose_values(*this, "data_ptr");
  array.storage()->expose();
  return array.data();
}

void detail::throw_ragged_rows(size_t first, size_t other) {
  fail("tensor: rows have {} and {} values; they must be equally long", first, other);
}

Tensor empty(const Shape& shape, const TensorOptions& options) {
  return finish(allocate("empty", shape, options), options);
}

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options) {
  const Array out = allocate("full", shape, options, value.dtype() == DType::f64 ? DType::f32 : value.dtype());
  fill(out, value);
  return finish(out, options);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) {
  check_shape("zeros", shape, options.dtype.value_or(DType::f32));
  return full(shape, 0.0, options);
}

Tensor ones(const Shape& shape, const TensorOptions& options) {
  check_shape("ones", shape, options.dtype.value_or(DType::f32));
  return full(shape, 1.0, options);
}

Tensor eye(int64_t size, const TensorOptions& options) {
  const Array out = allocate("eye", {size, size}, options);
  fill(out, 0);
  fill(out.as_strided({size}, {size + 1}, 0), 1);
  return finish(out, options);
}

Tensor arange(Scalar end, const TensorOptions& options) { return arange(0, end, 1, options); }
Tensor arange(Scalar start, Scalar end, const TensorOptions& options) { return arange(start, end, 1, options); }

Tensor arange(Scalar start, Scalar end, Scalar step, const TensorOptions& options) {
  const bool integral = start.dtype() != DType::f64 && end.dtype() != DType::f64 && step.dtype() != DType::f64;
  const Array out =
      allocate("arange", {range_length(start, end, step, integral)}, options, integral ? DType::i64 : DType::f32);
  if (out.numel() > 0) launch(op::Arange{.start = start, .step = step, .out = out});
  return finish(out, options);
}

Tensor empty_like(const Tensor& other) {
  impl_of(other, "empty_like");
  return empty(other.shape(), other.options());
}

Tensor zeros_like(const Tensor& other) {
  impl_of(other, "zeros_like");
  return zeros(other.shape(), other.options());
}

Tensor ones_like(const Tensor& other) {
  impl_of(other, "ones_like");
  return ones(other.shape(), other.options());
}

Tensor full_like(const Tensor& other, Scalar value) {
  impl_of(other, "full_like");
  return full(other.shape(), value, other.options());
}

Tensor rand(const Shape& shape, const TensorOptions& options, Generator& generator) {
  return drawn(allocate_floating("rand", shape, options), {.distribution = Distribution::uniform}, options, generator);
}

Tensor randn(const Shape& shape, const TensorOptions& options, Generator& generator) {
  return drawn(allocate_floating("randn", shape, options), {.distribution = Distribution::normal}, options, generator);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options, Generator& generator) {
  if (low >= high) fail("randint: [{}, {}) is empty; low must be below high", low, high);
  require_holds("randint", options.dtype.value_or(DType::i64), low, high - 1);
  return drawn(allocate("randint", shape, options, DType::i64),
               {.distribution = Distribution::integers, .low = low, .high = high}, options, generator);
}

Tensor randperm(int64_t count, const TensorOptions& options, Generator& generator) {
  const DType dtype = options.dtype.value_or(DType::i64);
  check_shape("randperm", {count}, dtype);
  if (count > 0) require_holds("randperm", dtype, 0, count - 1);
  const Tensor order = randint(0, INT64_MAX, {count}, {.device = options.device}, generator).topk(count).indices;
  return finish(cast(array_of(order), dtype), options);
}

Tensor rand_per_sample(const Shape& shape, const TensorOptions& options) {
  return drawn_per_sample("rand_per_sample", Distribution::uniform, shape, options);
}

Tensor randn_per_sample(const Shape& shape, const TensorOptions& options) {
  return drawn_per_sample("randn_per_sample", Distribution::normal, shape, options);
}

}  // namespace tessera
