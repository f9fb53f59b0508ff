#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "../core/device.h"
#include "../core/dtype.h"
#include "../core/error.h"
#include "../core/random.h"
#include "../core/scalar.h"
#include "../core/shape.h"
#include "hook_handle.h"

namespace tessera {

namespace detail {
struct TensorImpl;
struct TensorAccess;
}  // namespace detail

namespace indexing {
class IndexList;
}  // namespace indexing

class TensorOrScalar;
struct ValuesAndIndices;
enum class RoundingMode : uint8_t;

struct TensorOptions {
  std::optional<DType> dtype{};  ///< The default is f32, or i64 or bool for integer or bool values.
  Device device{};
  bool requires_grad = false;
};

struct VarianceOptions {
  double correction = 1;  ///< Subtracted from the number of elements in the divisor.
  bool keepdim = false;
};

struct UniqueOptions {
  bool return_inverse = false;
  bool return_counts = false;
  std::optional<int64_t> dim{};  ///< Compares whole slices along this dimension, instead of elements.
};

/// A multi-dimensional array with automatic differentiation. A Tensor is a shared handle: copies refer to the same
/// tensor, and `const` applies to the handle, not the data. As in PyTorch, most operations are both a method and a free
/// function. Those whose result's shape depends on the data synchronise with the device, and cannot be part of a graph.
class Tensor {
 public:
  /// Creates an undefined tensor, which stands for PyTorch's `None`. Computing with it throws.
  Tensor() = default;
  bool defined() const { return impl_ != nullptr; }
  /// Returns whether both handles refer to the same tensor. `==` compares elements instead.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }

  Shape shape() const;
  Shape strides() const;
  int64_t size(int64_t dim) const;
  int64_t dim() const;
  int64_t numel() const;
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;
  /// Returns this tensor's dtype and device, for creating another like it.
  TensorOptions options() const { return {.dtype = dtype(), .device = device()}; }
  /// Returns the device address of the first element. Autograd does not see writes through this pointer.
  void* data_ptr() const;

  // Reading synchronises with the device, and converts to T: double, float, int64_t, int32_t, uint8_t or bool.

  /// Returns the value of a tensor with one element.
  template <class T>
  T item() const {
    T value{};
    read_item(&value, detail::dtype_of<T>());
    return value;
  }

  /// Returns the elements in row-major order.
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>> values(static_cast<size_t>(numel()));
    read(values.data(), detail::dtype_of<T>());
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  // Gradients

  bool requires_grad() const;
  /// Sets whether a floating-point leaf requires gradients. Turning it off freezes a parameter.
  Tensor requires_grad_(bool requires_grad = true) const;
  bool is_leaf() const;
  /// Returns a leaf's accumulated gradient, or an undefined tensor. The gradient of a 16-bit tensor is f32.
  Tensor grad() const;
  /// Sets the gradient to a copy of `grad`. An undefined tensor clears it.
  void set_grad(const Tensor& grad) const;
  /// Makes `grad()` work on a tensor that is not a leaf.
  void retain_grad() const;
  /// Returns a tensor that shares this one's data and is detached from the autograd graph.
  Tensor detach() const;
  /// Backpropagates from this tensor and accumulates into the leaves. `gradient` is optional for a single element.
  void backward(const Tensor& gradient = {}, bool retain_graph = false) const;
  /// With `create_graph` the leaves' gradients get a history, which keeps the leaves alive until the gradients are
  /// cleared; `tessera::grad` avoids that. `retain_graph` then defaults to true.
  void backward(const Tensor& gradient, std::optional<bool> retain_graph, bool create_graph) const;
  /// The hook gets this tensor's complete gradient in each backward pass. It may return a replacement, but must not
  /// modify the gradient in place.
  HookHandle register_hook(std::function<Tensor(const Tensor& grad)> hook) const;
  /// The hook runs once in each backward pass, when this leaf's `grad()` is complete.
  HookHandle register_post_accumulate_grad_hook(std::function<void(const Tensor& leaf)> hook) const;

  // Conversions. All but `clone` return this tensor when no conversion is needed.

  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor to(Device device, DType dtype) const;
  Tensor type_as(const Tensor& other) const { return to(other.device(), other.dtype()); }
  Tensor cpu() const { return to(Device::cpu()); }
  Tensor contiguous() const;
  Tensor clone() const;

  // Views share this tensor's data. `reshape` and `flatten` copy when strides cannot express the result.

  /// One size may be -1. Convolutions return channels-last tensors, so use `reshape` on their results.
  Tensor view(const Shape& shape) const;
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int64_t start_dim = 0, int64_t end_dim = -1) const;
  Tensor unflatten(int64_t dim, const Shape& sizes) const;
  Tensor squeeze(const Dims& dims = {}) const;
  Tensor unsqueeze(int64_t dim) const;
  Tensor transpose(int64_t dim0, int64_t dim1) const;
  Tensor t() const;
  Tensor permute(const Dims& order) const;
  /// A size of -1 leaves that dimension unchanged.
  Tensor expand(const Shape& shape) const;
  Tensor view_as(const Tensor& other) const { return view(other.shape()); }
  Tensor reshape_as(const Tensor& other) const { return reshape(other.shape()); }
  Tensor expand_as(const Tensor& other) const { return expand(other.shape()); }
  Tensor narrow(int64_t dim, int64_t start, int64_t length) const;
  /// Applies Python's `start:end:step` to one dimension. The step must be positive.
  Tensor slice(int64_t dim, std::optional<int64_t> start = {}, std::optional<int64_t> end = {}, int64_t step = 1) const;
  Tensor select(int64_t dim, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }
  std::vector<Tensor> split(int64_t split_size, int64_t dim = 0) const;
  std::vector<Tensor> split_with_sizes(const std::vector<int64_t>& sizes, int64_t dim = 0) const;
  std::vector<Tensor> chunk(int64_t chunks, int64_t dim = 0) const;
  std::vector<Tensor> unbind(int64_t dim = 0) const;
  /// Splits into exactly `sections` parts, whose sizes differ by at most 1.
  std::vector<Tensor> tensor_split(int64_t sections, int64_t dim = 0) const;
  /// Splits before each of `indices`.
  std::vector<Tensor> tensor_split(const std::vector<int64_t>& indices, int64_t dim = 0) const;
  std::vector<Tensor> tensor_split(std::initializer_list<int64_t> indices, int64_t dim = 0) const;
  /// Reads the number of sections from a scalar, or the indices from a vector.
  std::vector<Tensor> tensor_split(const Tensor& indices_or_sections, int64_t dim = 0) const;
  /// Replaces two dimensions by a last one that runs along their diagonal. A positive `offset` is above the main one.
  Tensor diagonal(int64_t offset = 0, int64_t dim1 = 0, int64_t dim2 = 1) const;

  // These return rearranged copies.

  /// Lays copies of the tensor side by side. `repeats` has a count for each dimension, and may add leading ones.
  Tensor repeat(const Shape& repeats) const;
  /// Like `repeat`, but missing leading counts are 1.
  Tensor tile(const Shape& repeats) const;
  /// Repeats each slice along `dim` in place, or each element of the flattened tensor.
  Tensor repeat_interleave(int64_t repeats, std::optional<int64_t> dim = {}) const;
  /// Takes a count for each slice. The shape depends on the data unless `output_size` gives the sum of the counts.
  Tensor repeat_interleave(const Tensor& repeats, std::optional<int64_t> dim = {},
                           std::optional<int64_t> output_size = {}) const;
  /// Shifts elements cyclically along each of `dims`, or along the flattened tensor.
  Tensor roll(const Dims& shifts, const Dims& dims = {}) const;
  /// Returns the windows of `size` elements that start every `step` along `dim`, in a new last dimension.
  Tensor unfold(int64_t dim, int64_t size, int64_t step) const;

  // Python's indexing. autograd/ops/index.h lists the kinds of index.

  /// Returns `x[indices]`. That is a view unless the indices include a bool, a mask or an index tensor with dimensions.
  /// With a mask, the shape depends on the data.
  Tensor index(const indexing::IndexList& indices) const;
  /// Performs `x[indices] = value`, which broadcasts `value` and converts its dtype and device. If an element is named
  /// twice, the last value wins; with `accumulate`, all are added to the element. A mask is read on the host, unless it
  /// is the only tensor among the indices and all that it selects gets the same value.
  Tensor index_put_(const indexing::IndexList& indices, const TensorOrScalar& value, bool accumulate = false) const;
  Tensor index_put(const indexing::IndexList& indices, const TensorOrScalar& value, bool accumulate = false) const;

  // These return copies. Indices are i64 or i32, and cannot be negative, except in `index_fill`. Masks are bool.

  Tensor gather(int64_t dim, const Tensor& index) const;
  Tensor index_select(int64_t dim, const Tensor& index) const;
  /// Reverses the listed dimensions, and none if the list is empty.
  Tensor flip(const Dims& dims) const;
  /// Returns a copy with each element of `source` added at its `index` along `dim`. This is the adjoint of `gather`.
  Tensor scatter_add(int64_t dim, const Tensor& index, const Tensor& source) const;
  /// Returns a copy that holds `value` where the bool `mask` is true.
  Tensor masked_fill(const Tensor& mask, Scalar value) const;
  Tensor masked_fill(const Tensor& mask, const Tensor& value) const;
  /// Returns a copy that holds the first elements of `source`, in order, where `mask` is true.
  Tensor masked_scatter(const Tensor& mask, const Tensor& source) const;
  /// Like `scatter_add`, but overwrites. If an index is repeated, the last value wins and gets the gradient.
  Tensor scatter(int64_t dim, const Tensor& index, const TensorOrScalar& source) const;
  /// Returns a copy with slice i of `alpha * source` added to slice `index[i]` along `dim`.
  Tensor index_add(int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha = 1) const;
  /// Like `index_add`, but overwrites. If an index is repeated, the last slice wins and gets the gradient.
  Tensor index_copy(int64_t dim, const Tensor& index, const Tensor& source) const;
  Tensor index_fill(int64_t dim, const Tensor& index, const TensorOrScalar& value) const;

  // The shapes of these results depend on the data.

  /// Returns a vector of the elements where `mask` is true.
  Tensor masked_select(const Tensor& mask) const;
  /// Returns a row of i64 coordinates for each element that is not 0. `where(x)` returns the columns instead.
  Tensor nonzero() const;
  Tensor argwhere() const { return nonzero(); }
  /// Returns the distinct elements in ascending order. Every NaN is distinct.
  Tensor unique() const;
  /// Also returns each element's place among those values, and each value's count. They are undefined unless asked for.
  std::tuple<Tensor, Tensor, Tensor> unique(const UniqueOptions& options) const;
  /// Like `unique`, but keeps the order and merges only neighbours.
  Tensor unique_consecutive() const;
  std::tuple<Tensor, Tensor, Tensor> unique_consecutive(const UniqueOptions& options) const;
  /// Counts how often each of 0, 1, 2 and so on occurs in a vector of integers, or sums `weights` instead.
  Tensor bincount(const Tensor& weights = {}, int64_t minlength = 0) const;

  // Reductions. With no dimensions given, they reduce over all of them.

  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;
  Tensor var(const Dims& dims = {}, const VarianceOptions& options = {}) const;
  Tensor std(const Dims& dims = {}, const VarianceOptions& options = {}) const;
  /// Returns the Euclidean norm. Unlike PyTorch's, it takes no order; `vector_norm` does.
  Tensor norm(const Dims& dims = {}, bool keepdim = false) const;
  template <std::integral Dim, std::integral Flag>
    requires(!std::same_as<Flag, bool>)
  [[deprecated("this means norm(dim, keepdim); for PyTorch's norm(p, dim), write vector_norm(x, p, dim)")]]
  Tensor norm(Dim dim, Flag keepdim) const {
    return norm(Dims(dim), keepdim != 0);
  }
  /// Returns the product, which is i64 for integer inputs.
  Tensor prod(const Dims& dims = {}, bool keepdim = false) const;
  Tensor logsumexp(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amax(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amin(const Dims& dims = {}, bool keepdim = false) const;
  Tensor any(const Dims& dims = {}, bool keepdim = false) const;
  Tensor all(const Dims& dims = {}, bool keepdim = false) const;
  Tensor max() const;
  Tensor min() const;
  /// Ties go to the first index. NaN counts as the largest value and, except in `topk`, also as the smallest.
  ValuesAndIndices max(int64_t dim, bool keepdim = false) const;
  ValuesAndIndices min(int64_t dim, bool keepdim = false) const;
  Tensor argmax(std::optional<int64_t> dim = {}, bool keepdim = false) const;
  Tensor argmin(std::optional<int64_t> dim = {}, bool keepdim = false) const;
  ValuesAndIndices topk(int64_t k, int64_t dim = -1, bool largest = true) const;
  /// Sorts stably, with NaN as the largest value.
  ValuesAndIndices sort(int64_t dim = -1, bool descending = false) const;
  Tensor argsort(int64_t dim = -1, bool descending = false) const;
  /// Returns the cumulative sum, which is i64 for integer inputs.
  Tensor cumsum(int64_t dim) const;
  Tensor cumprod(int64_t dim) const;
  /// Returns the running maximum, and the last index at which it occurred.
  ValuesAndIndices cummax(int64_t dim) const;
  ValuesAndIndices cummin(int64_t dim) const;
  /// Takes differences of neighbours `n` times, after joining `prepend` and `append` to the tensor.
  Tensor diff(int64_t n = 1, int64_t dim = -1, const Tensor& prepend = {}, const Tensor& append = {}) const;
  /// Returns the lower of the two middle values if their number is even, and NaN if any value is NaN.
  Tensor median() const;
  ValuesAndIndices median(int64_t dim, bool keepdim = false) const;
  /// Counts the elements in equal bins from `min` to `max`. If those are equal, the bins span the data.
  Tensor histc(int64_t bins = 100, double min = 0, double max = 0) const;

  // Products of floating-point tensors. `outer` also takes integers.

  Tensor matmul(const Tensor& other) const;
  /// `mm` multiplies two matrices, and `bmm` two batches of equally many. Neither broadcasts.
  Tensor mm(const Tensor& other) const;
  Tensor bmm(const Tensor& other) const;
  /// Returns `beta * x + alpha * bmm(batch1, batch2)`. If `beta` is 0, the values of x are ignored.
  Tensor baddbmm(const Tensor& batch1, const Tensor& batch2, double beta = 1, double alpha = 1) const;
  Tensor outer(const Tensor& other) const;

  // Elementwise operations. The free functions and operators state their contracts.

  Tensor add(const TensorOrScalar& other, Scalar alpha = 1) const;
  Tensor sub(const TensorOrScalar& other, Scalar alpha = 1) const;
  Tensor mul(const TensorOrScalar& other) const;
  Tensor div(const TensorOrScalar& other) const;
  Tensor floor_divide(const TensorOrScalar& other) const;
  Tensor remainder(const TensorOrScalar& other) const;
  Tensor maximum(const TensorOrScalar& other) const;
  Tensor minimum(const TensorOrScalar& other) const;
  Tensor xlogy(const TensorOrScalar& other) const;
  Tensor eq(const TensorOrScalar& other) const;
  Tensor ne(const TensorOrScalar& other) const;
  Tensor lt(const TensorOrScalar& other) const;
  Tensor le(const TensorOrScalar& other) const;
  Tensor gt(const TensorOrScalar& other) const;
  Tensor ge(const TensorOrScalar& other) const;
  Tensor pow(const TensorOrScalar& exponent) const;
  Tensor clamp(const std::optional<TensorOrScalar>& min) const;
  Tensor clamp(const std::optional<TensorOrScalar>& min, const std::optional<TensorOrScalar>& max) const;
  Tensor clamp_min(const TensorOrScalar& min) const;
  Tensor clamp_max(const TensorOrScalar& max) const;
  Tensor lerp(const Tensor& end, double weight) const;
  /// Keeps this tensor's elements where `condition` is true, and takes those of `other` elsewhere.
  Tensor where(const Tensor& condition, const TensorOrScalar& other) const;
  /// Replaces NaN and the infinities. The latter default to the dtype's largest and smallest finite values.
  Tensor nan_to_num(double nan = 0, std::optional<double> posinf = {}, std::optional<double> neginf = {}) const;
  Tensor logical_and(const Tensor& other) const;
  Tensor logical_or(const Tensor& other) const;
  bool equal(const Tensor& other) const;
  bool allclose(const Tensor& other, double rtol = 1e-5, double atol = 1e-8) const;
  Tensor neg() const;
  Tensor logical_not() const;
  Tensor isnan() const;
  Tensor isinf() const;
  Tensor isfinite() const;
  Tensor abs() const;
  Tensor sign() const;
  Tensor floor() const;
  Tensor ceil() const;
  Tensor round() const;
  Tensor square() const;
  Tensor relu() const;
  Tensor reciprocal() const;
  Tensor sqrt() const;
  Tensor rsqrt() const;
  Tensor exp() const;
  Tensor expm1() const;
  Tensor log() const;
  Tensor log1p() const;
  Tensor sin() const;
  Tensor cos() const;
  Tensor tanh() const;
  Tensor erf() const;
  Tensor sigmoid() const;
  Tensor softmax(int64_t dim) const;
  Tensor log_softmax(int64_t dim) const;
  Tensor tril(int64_t diagonal = 0) const;
  Tensor triu(int64_t diagonal = 0) const;

  // The functions of the same names in autograd/ops/ state these contracts too.

  Tensor tan() const;
  Tensor asin() const;
  Tensor acos() const;
  Tensor atan() const;
  Tensor sinh() const;
  Tensor cosh() const;
  Tensor asinh() const;
  Tensor acosh() const;
  Tensor atanh() const;
  Tensor deg2rad() const;
  Tensor rad2deg() const;
  Tensor exp2() const;
  Tensor log2() const;
  Tensor log10() const;
  Tensor erfc() const;
  Tensor erfinv() const;
  Tensor lgamma() const;
  Tensor digamma() const;
  Tensor trunc() const;
  Tensor frac() const;
  Tensor signbit() const;
  Tensor isposinf() const;
  Tensor isneginf() const;
  Tensor bitwise_not() const;
  Tensor logit(std::optional<double> eps = {}) const;
  Tensor round(int64_t decimals) const;
  Tensor atan2(const TensorOrScalar& other) const;
  Tensor hypot(const TensorOrScalar& other) const;
  Tensor logaddexp(const TensorOrScalar& other) const;
  Tensor copysign(const TensorOrScalar& other) const;
  Tensor fmod(const TensorOrScalar& other) const;
  Tensor fmax(const TensorOrScalar& other) const;
  Tensor fmin(const TensorOrScalar& other) const;
  Tensor bitwise_and(const TensorOrScalar& other) const;
  Tensor bitwise_or(const TensorOrScalar& other) const;
  Tensor bitwise_xor(const TensorOrScalar& other) const;
  Tensor div(const TensorOrScalar& other, RoundingMode rounding_mode) const;
  Tensor logical_xor(const Tensor& other) const;
  Tensor lerp(const Tensor& end, const Tensor& weight) const;
  Tensor addcmul(const Tensor& a, const Tensor& b, Scalar value = 1) const;
  Tensor addcdiv(const Tensor& a, const Tensor& b, Scalar value = 1) const;
  Tensor movedim(const Dims& source, const Dims& destination) const;
  Tensor swapaxes(int64_t dim0, int64_t dim1) const;
  Tensor broadcast_to(const Shape& shape) const;
  Tensor take(const Tensor& index) const;
  Tensor dot(const Tensor& other) const;
  Tensor trace() const;
  Tensor diag(int64_t diagonal = 0) const;
  Tensor count_nonzero(const Dims& dims = {}) const;
  Tensor nansum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor nanmean(const Dims& dims = {}, bool keepdim = false) const;

  // These create a tensor with this one's dtype and device.

  Tensor new_empty(const Shape& shape) const;
  Tensor new_full(const Shape& shape, Scalar value) const;
  Tensor new_zeros(const Shape& shape) const { return new_full(shape, 0); }
  Tensor new_ones(const Shape& shape) const { return new_full(shape, 1); }

  // Random draws

  /// Draws 1 with each element's probability, and otherwise 0, in this tensor's dtype.
  Tensor bernoulli(Generator& generator = default_generator()) const;
  Tensor multinomial(int64_t num_samples, bool replacement = false, Generator& generator = default_generator()) const;

  // In-place operations return this tensor and are differentiable, also through views. Modifying a leaf that requires
  // gradients needs a NoGradGuard. Backward throws if a value that it needs has been modified.

  /// Copies `source` into this tensor, broadcasting it and converting its dtype and device.
  Tensor copy_(const Tensor& source) const;
  Tensor fill_(Scalar value) const;
  Tensor zero_() const { return fill_(0); }
  Tensor add_(const TensorOrScalar& other, Scalar alpha = 1) const;
  Tensor sub_(const TensorOrScalar& other, Scalar alpha = 1) const;
  Tensor mul_(const TensorOrScalar& other) const;
  Tensor div_(const TensorOrScalar& other) const;
  Tensor addcmul_(const Tensor& a, const Tensor& b, Scalar value = 1) const;
  Tensor addcdiv_(const Tensor& a, const Tensor& b, Scalar value = 1) const;
  Tensor lerp_(const Tensor& end, double weight) const;
  Tensor lerp_(const Tensor& end, const Tensor& weight) const;
  Tensor clamp_(std::optional<Scalar> min, std::optional<Scalar> max = {}) const;
  /// Takes tensors as bounds. It is a template so that calls with numbers prefer the form above.
  template <class = void>
  Tensor clamp_(const std::optional<TensorOrScalar>& min, const std::optional<TensorOrScalar>& max) const {
    return clamp_between_(min, max);
  }
  Tensor masked_fill_(const Tensor& mask, const TensorOrScalar& value) const;
  Tensor masked_scatter_(const Tensor& mask, const Tensor& source) const;
  Tensor scatter_(int64_t dim, const Tensor& index, const TensorOrScalar& source) const;
  Tensor scatter_add_(int64_t dim, const Tensor& index, const Tensor& source) const;
  Tensor index_add_(int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha = 1) const;
  Tensor index_copy_(int64_t dim, const Tensor& index, const Tensor& source) const;
  Tensor index_fill_(int64_t dim, const Tensor& index, const TensorOrScalar& value) const;
  Tensor uniform_(double from = 0, double to = 1, Generator& generator = default_generator()) const;
  Tensor normal_(double mean = 0, double std = 1, Generator& generator = default_generator()) const;
  Tensor exponential_(double lambda = 1, Generator& generator = default_generator()) const;
  Tensor bernoulli_(double p = 0.5, Generator& generator = default_generator()) const;
  Tensor operator+=(const TensorOrScalar& other) const { return add_(other); }
  Tensor operator-=(const TensorOrScalar& other) const { return sub_(other); }
  Tensor operator*=(const TensorOrScalar& other) const { return mul_(other); }
  Tensor operator/=(const TensorOrScalar& other) const { return div_(other); }

  // Assigning rebinds a handle, so `x[0] = y` would do nothing. It does not compile; write `x[0].copy_(y)`.
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

 private:
  friend struct detail::TensorAccess;

  void read(void* host, DType dtype) const;
  void read_item(void* host, DType dtype) const;
  Tensor clamp_between_(const std::optional<TensorOrScalar>& min, const std::optional<TensorOrScalar>& max) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

/// An argument that is either a tensor or a C++ number.
class TensorOrScalar {
 public:
  TensorOrScalar(Tensor tensor) : tensor_(std::move(tensor)) {}
  TensorOrScalar(Scalar value) : scalar_(value) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  TensorOrScalar(T value) : scalar_(value) {}

  const Tensor& tensor() const { return tensor_; }
  const std::optional<Scalar>& scalar() const { return scalar_; }

 private:
  Tensor tensor_;
  std::optional<Scalar> scalar_;
};

using TensorFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

/// Formats a tensor as PyTorch does. A large tensor shows only its first and last elements.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace tessera
