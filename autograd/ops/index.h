#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "../tensor.h"

// The arguments of `Tensor::index` and `Tensor::index_put_`, spelled as in LibTorch. Python's `x[..., 1:, None, mask]`
// is `x.index({Ellipsis, Slice(1), None, mask})`.
namespace tessera::indexing {

struct EllipsisIndexType {};

// NOLINTBEGIN(readability-identifier-naming): Python's names.
/// Inserts a dimension of size 1, or leaves out a part of a Slice.
inline constexpr std::nullopt_t None = std::nullopt;
/// Stands for all the dimensions that no other index names. The string "..." does too.
inline constexpr EllipsisIndexType Ellipsis{};
// NOLINTEND(readability-identifier-naming)

/// Python's `start:stop:step`. Negative bounds count from the end, and the step must be positive.
class Slice {
 public:
  explicit Slice(std::optional<int64_t> start = None, std::optional<int64_t> stop = None,
                 std::optional<int64_t> step = None)
      : start_(start), stop_(stop), step_(step.value_or(1)) {}

  std::optional<int64_t> start() const { return start_; }
  std::optional<int64_t> stop() const { return stop_; }
  int64_t step() const { return step_; }

 private:
  std::optional<int64_t> start_;
  std::optional<int64_t> stop_;
  int64_t step_;
};

/// One index. A tensor is a bool mask, or holds i64 or i32 positions, which may be negative. A scalar tensor of
/// integers is read on the host, and counts as an integer.
class TensorIndex {
 public:
  TensorIndex(std::nullopt_t /*none*/) : kind_(Kind::none) {}
  TensorIndex(EllipsisIndexType /*ellipsis*/) : kind_(Kind::ellipsis) {}
  TensorIndex(const char* ellipsis);
  template <std::integral T>
  TensorIndex(T value)
      : kind_(std::same_as<T, bool> ? Kind::boolean : Kind::integer), integer_(static_cast<int64_t>(value)) {}
  TensorIndex(Slice slice) : kind_(Kind::slice), slice_(slice) {}
  TensorIndex(Tensor tensor) : kind_(Kind::tensor), tensor_(std::move(tensor)) {}

  bool is_none() const { return kind_ == Kind::none; }
  bool is_ellipsis() const { return kind_ == Kind::ellipsis; }
  bool is_integer() const { return kind_ == Kind::integer; }
  bool is_boolean() const { return kind_ == Kind::boolean; }
  bool is_slice() const { return kind_ == Kind::slice; }
  bool is_tensor() const { return kind_ == Kind::tensor; }

  int64_t integer() const { return integer_; }
  bool boolean() const { return integer_ != 0; }
  const Slice& slice() const { return slice_; }
  const Tensor& tensor() const { return tensor_; }

 private:
  enum class Kind : uint8_t { none, ellipsis, integer, boolean, slice, tensor };

  Kind kind_;
  int64_t integer_ = 0;
  Slice slice_;
  Tensor tensor_;
};

/// What stands between Python's brackets: a braced list, or a vector of indices or of tensors.
class IndexList {
 public:
  IndexList(std::initializer_list<TensorIndex> indices) : indices_(indices) {}
  IndexList(std::vector<TensorIndex> indices) : indices_(std::move(indices)) {}
  IndexList(const std::vector<Tensor>& tensors) : indices_(tensors.begin(), tensors.end()) {}

  auto begin() const { return indices_.begin(); }
  auto end() const { return indices_.end(); }

 private:
  std::vector<TensorIndex> indices_;
};

}  // namespace tessera::indexing
