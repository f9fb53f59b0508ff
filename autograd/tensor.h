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
  std::optional<DType> dtype{};  ///< Unset: f32, or i64 or bool where the values are such.
  Device device{};
  bool requires_grad = false;
};

struct VarianceOptions {
  double correction = 1;  ///< Subtracted from the count.
  bool keepdim = false;
};

/// A shared handle of an array and its gradient record. Copies name the same tensor, and `const` applies to the handle,
/// not the data. Views, reductions, conversions and in-place edits are methods; arithmetic and layers are functions.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none". Any other use of it throws.
  Tensor() = default;
  bool defined() const { return impl_ != nullptr; }
  /// Whether both handles name one tensor. `==` compares elements.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }

  Shape shape() const;
  Shape strides() const;
  int64_t size(int64_t dim) const;
  int64_t dim() const;
  int64_t numel() const;
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;
  /// This tensor's dtype and device, for making another.
  TensorOptions options() const { return {.dtype = dtype(), .device = device()}; }
  /// The first element, in the device's memory; `strides` gives the rest. Autograd does not see edits made through it.
  void* data_ptr() const;

  // Reading waits for the device, and converts to T: double, float, int64_t, int32_t, uint8_t or bool.

  /// The only element.
  template <class T>
  T item() const {
    T value{};
    read_item(&value, detail::dtype_of<T>());
    return value;
  }

  /// The elements in row-major order.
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
  /// For floating leaves. Turning it off freezes a parameter.
  Tensor requires_grad_(bool requires_grad = true) const;
  bool is_leaf() const;
  /// The accumulated gradient of a leaf, or undefined. A 16-bit tensor's is f32.
  Tensor grad() const;
  /// Copies `grad`; an undefined one clears the gradient.
  void set_grad(const Tensor& grad) const;
  /// Makes `grad()` work on a tensor that is not a leaf.
  void retain_grad() const;
  /// The same data, with no history.
  Tensor detach() const;
  /// Adds this tensor's gradient to the leaves that it came from. `gradient` may be left out for a single element.
  void backward(const Tensor& gradient = {}, bool retain_graph = false) const;
  /// Sees this tensor's whole gradient in each backward pass, and may return a replacement. It must not edit it.
  HookHandle register_hook(std::function<Tensor(const Tensor& grad)> hook) const;
  /// For a leaf: runs once in each backward pass, when `grad()` is complete.
  HookHandle register_post_accumulate_grad_hook(std::function<void(const Tensor& leaf)> hook) const;

  // Conversions. All but `clone` return this tensor when it already fits.

  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor to(Device device, DType dtype) const;
  Tensor cpu() const { return to(Device::cpu()); }
  Tensor contiguous() const;
  Tensor clone() const;

  // Views share this tensor's data. `reshape` and `flatten` copy when strides cannot express the result.

  /// One size may be -1. Convolutions give channels-last results, so prefer `reshape` after them.
  Tensor view(const Shape& shape) const;
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int64_t start_dim = 0, int64_t end_dim = -1) const;
  Tensor unflatten(int64_t dim, const Shape& sizes) const;
  Tensor squeeze(const Dims& dims = {}) const;
  Tensor unsqueeze(int64_t dim) const;
  Tensor transpose(int64_t dim0, int64_t dim1) const;
  Tensor t() const;
  Tensor permute(const Dims& order) const;
  /// -1 keeps a size.
  Tensor expand(const Shape& shape) const;
  Tensor narrow(int64_t dim, int64_t start, int64_t length) const;
  /// Python's `start:end:step` on one dimension, with a positive step.
  Tensor slice(int64_t dim, std::optional<int64_t> start = {}, std::optional<int64_t> end = {}, int64_t step = 1) const;
  Tensor select(int64_t dim, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }
  std::vector<Tensor> split(int64_t split_size, int64_t dim = 0) const;
  std::vector<Tensor> split_with_sizes(const std::vector<int64_t>& sizes, int64_t dim = 0) const;
  std::vector<Tensor> chunk(int64_t chunks, int64_t dim = 0) const;
  std::vector<Tensor> unbind(int64_t dim = 0) const;

  // Copies picked by i64 or i32 indices, which cannot be negative.

  Tensor gather(int64_t dim, const Tensor& index) const;
  Tensor index_select(int64_t dim, const Tensor& index) const;
  Tensor flip(const Dims& dims) const;
  /// A copy with each element of `source` added where `index` says along `dim`: the adjoint of `gather`.
  Tensor scatter_add(int64_t dim, const Tensor& index, const Tensor& source) const;
  /// A copy that holds `value` where the bool `mask` is true.
  Tensor masked_fill(const Tensor& mask, Scalar value) const;

  // Reductions. With no dimensions given they reduce all.

  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;
  Tensor var(const Dims& dims = {}, const VarianceOptions& options = {}) const;
  Tensor std(const Dims& dims = {}, const VarianceOptions& options = {}) const;
  /// The Euclidean norm.
  Tensor norm(const Dims& dims = {}, bool keepdim = false) const;
  Tensor logsumexp(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amax(const Dims& dims = {}, bool keepdim = false) const;
  Tensor amin(const Dims& dims = {}, bool keepdim = false) const;
  Tensor any(const Dims& dims = {}, bool keepdim = false) const;
  Tensor all(const Dims& dims = {}, bool keepdim = false) const;
  Tensor max() const { return amax(); }
  Tensor min() const { return amin(); }
  /// Of equal values, these pick the first. NaN counts as the largest and, outside `topk`, also as the smallest.
  ValuesAndIndices max(int64_t dim, bool keepdim = false) const;
  ValuesAndIndices min(int64_t dim, bool keepdim = false) const;
  Tensor argmax(std::optional<int64_t> dim = {}, bool keepdim = false) const;
  Tensor argmin(std::optional<int64_t> dim = {}, bool keepdim = false) const;
  ValuesAndIndices topk(int64_t k, int64_t dim = -1, bool largest = true) const;
  /// Stable, with NaN as the largest value.
  ValuesAndIndices sort(int64_t dim = -1, bool descending = false) const;
  Tensor argsort(int64_t dim = -1, bool descending = false) const;
  /// Integers give i64.
  Tensor cumsum(int64_t dim) const;

  // In-place edits return this tensor, and are differentiable, through views too. Editing a leaf that requires
  // gradients needs a NoGradGuard. Backward throws if a value that it needs has been edited.

  /// Broadcasts, casts and crosses devices.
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

/// Like PyTorch's: large tensors show only their edges.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace tessera
