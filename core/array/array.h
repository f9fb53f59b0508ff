#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/device.h"
#include "core/dtype.h"
#include "core/shape.h"

namespace tessera::detail {

class Storage;

/// A strided view of a Storage, with no gradient record. Strides and offset count elements and are never negative.
/// Constness is the handle's, not the data's. View methods trust their arguments: callers check users' input first.
class Array {
 public:
  Array() = default;
  Array(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, const Shape& strides, int64_t offset = 0);

  /// Uninitialised and row-major.
  static Array empty(const Shape& shape, DType dtype, Device device);
  /// [N, C, H, W] in shape and N, H, W, C in memory.
  static Array empty_channels_last(const Shape& shape, DType dtype, Device device);
  /// `strides` must be dense.
  static Array empty_strided(const Shape& shape, const Shape& strides, DType dtype, Device device);
  /// Dense, with its dimensions in the memory order of `other`.
  static Array empty_like(const Array& other, std::optional<DType> dtype = {});
  /// Row-major, over a storage that holds no memory yet.
  static Array unallocated(const Shape& shape, DType dtype, Device device);
  /// A row-major view of host memory that the caller keeps alive.
  static Array borrow(const void* data, const Shape& shape, DType dtype);

  bool defined() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int rank() const { return shape_.size(); }
  int64_t numel() const { return shape_.numel(); }
  size_t nbytes() const { return static_cast<size_t>(numel()) * element_size(dtype_); }
  /// A negative `dim` counts from the end.
  int64_t size(int dim) const { return shape_[dim < 0 ? dim + rank() : dim]; }
  int64_t stride(int dim) const { return strides_[dim < 0 ? dim + rank() : dim]; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int64_t offset() const { return offset_; }
  const std::shared_ptr<Storage>& storage() const { return storage_; }

  /// The first element; null for an undefined array. For kernels only.
  void* data() const;
  template <class T>
  T* data() const {
    return static_cast<T*>(data());
  }

  // These ignore the strides of dimensions of size 1, so kernels must not rely on those strides.
  bool is_contiguous() const;
  bool is_channels_last() const;
  /// Whether the elements fill one range of memory, in any order of dimensions.
  bool is_dense() const;
  /// Whether a zero stride makes several elements share an address.
  bool is_broadcast() const;

  Array as_strided(const Shape& shape, const Shape& strides, int64_t offset) const;
  Array narrow(int dim, int64_t start, int64_t length, int64_t step = 1) const;
  Array select(int dim, int64_t index) const;
  Array transpose(int dim0, int dim1) const;
  Array permute(const Shape& order) const;
  Array unsqueeze(int dim) const;
  /// Broadcasts to `shape`, which may add leading dimensions.
  Array expand(const Shape& shape) const;
  /// The same elements in row-major order under another shape, if strides can express that.
  std::optional<Array> try_view(const Shape& shape) const;

 private:
  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Shape strides_;
  int64_t offset_ = 0;
  Device device_;
  DType dtype_ = DType::f32;
};

}  // namespace tessera::detail
