#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../core/device.h"
#include "../core/dtype.h"
#include "../core/error.h"
#include "../core/scalar.h"
#include "../core/shape.h"
#include "hook_handle.h"

namespace tessera {

namespace detail {
struct TensorImpl;
struct TensorAccess;
}  // namespace detail

class TensorOrScalar;
struct ValuesAndIndices;

struct TensorOptions {
  std::optional<DType> dtype{};  ///< The default is f32, or i64 or bool for integer or bool values.
  Device device{};
  bool requires_grad = false;
};

struct VarianceOptions {
  double correction = 1;  ///< Subtracted from the number of elements in the divisor.
  bool keepdim = false;
};

/// A multi-dimensional array with automatic differentiation. A Tensor is a shared handle: copies refer to the same
/// tensor, and `const` applies to the handle, not the data. Views, reductions, conversions and in-place operations are
/// methods; arithmetic and layers are free functions.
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
  /// The hook gets this tensor's complete gradient in each backward pass. It may return a replacement, but must not
  /// modify the gradient in place.
  HookHandle register_hook(std::function<Tensor(const Tensor& grad)> hook) const;
  /// The hook runs once in each backward pass, when this leaf's `grad()` is complete.
  HookHandle register_post_accumulate_grad_hook(std::function<void(const Tensor& leaf)> hook) const;

  // Conversions. All but `clone` return this tensor when no conversion is needed.

  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor to(Device device, DType dtype) const;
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
  Tensor narrow(int64_t dim, int64_t start, int64_t length) const;
  /// Applies Python's `start:end:step` to one dimension. The step must be positive.
  Tensor slice(int64_t dim, std::optional<int64_t> start = {}, std::optional<int64_t> end = {}, int64_t step = 1) const;
  Tensor select(int64_t dim, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }
  std::vector<Tensor> split(int64_t split_size, int64_t dim = 0) const;
  std::vector<Tensor> split_with_sizes(const std::vector<int64_t>& sizes, int64_t dim = 0) const;
  std::vector<Tensor> chunk(int64_t chunks, int64_t dim = 0) const;
  std::vector<Tensor> unbind(int64_t dim = 0) const;

  // Indexing returns copies. Indices are i64 or i32, and cannot be negative.

  Tensor gather(int64_t dim, const Tensor& index) const;
  Tensor index_select(int64_t dim, const Tensor& index) const;
  Tensor flip(const Dims& dims) const;
  /// Returns a copy with each element of `source` added at its `index` along `dim`. This is the adjoint of `gather`.
  Tensor scatter_add(int64_t dim, const Tensor& index, const Tensor& source) const;
  /// Returns a copy that holds `value` where the bool `mask` is true.
  Tensor masked_fill(const Tensor& mask, Scalar value) const;

  // Reductions. With no dimensions given, they reduce over all of them.

  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;
  Tensor var(const Dims& dims = {}, const VarianceOptions& options = {}) const;
  Tensor std(const Dims& dims = {}, const VarianceOptions& options = {}) const;
  /// Returns the Euclidean norm.
  Tensor norm(const Dims& dims = {}, bool keepdim = false) const;
  Tensor logsumexp(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amax(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amin(const Dims& dims = {}, bool keepdim = false) const;
  Tensor any(const Dims& dims = {}, bool keepdim = false) const;
  Tensor all(const Dims& dims = {}, bool keepdim = false) const;
  Tensor max() const { return amax(); }
  Tensor min() const { return amin(); }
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
  Tensor lerp_(const Tensor& end, double weight) const;
  Tensor clamp_(std::optional<Scalar> min, std::optional<Scalar> max = {}) const;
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
