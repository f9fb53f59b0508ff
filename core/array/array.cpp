#include "core/array/array.h"

#include <algorithm>
#include <utility>

#include "core/array/geometry.h"
#include "core/array/storage.h"

namespace tessera::detail {
namespace {

bool has_strides(const Array& array, const Shape& strides) {
  for (int dim = 0; dim < array.rank(); ++dim) {
    if (array.size(dim) > 1 && array.stride(dim) != strides[dim]) return array.numel() == 0;
  }
  return true;
}

std::shared_ptr<Storage> storage_for(const Shape& shape, DType dtype, Device device) {
  check_shape("allocate", shape, dtype);
  return std::make_shared<Storage>(static_cast<size_t>(shape.numel()) * element_size(dtype), device);
}

}  // namespace

Array::Array(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, const Shape& strides, int64_t offset)
    : storage_(std::move(storage)),
      shape_(shape),
      strides_(strides),
      offset_(offset),
      device_(storage_->device()),
      dtype_(dtype) {}

Array Array::empty(const Shape& shape, DType dtype, Device device) {
  Array array = unallocated(shape, dtype, device);
  array.storage_->acquire();
  return array;
}

Array Array::empty_channels_last(const Shape& shape, DType dtype, Device device) {
  Array array = empty(shape, dtype, device);
  array.strides_ = channels_last_strides(shape);
  return array;
}

Array Array::empty_strided(const Shape& shape, const Shape& strides, DType dtype, Device device) {
  Array array = empty(shape, dtype, device);
  array.strides_ = strides;
  return array;
}

Array Array::empty_like(const Array& other, std::optional<DType> dtype) {
  return empty_strided(other.shape_, dense_strides_like(other.shape_, other.strides_), dtype.value_or(other.dtype_),
                       other.device_);
}

Array Array::unallocated(const Shape& shape, DType dtype, Device device) {
  auto storage = storage_for(shape, dtype, device);
  return {std::move(storage), dtype, shape, contiguous_strides(shape)};
}

Array Array::borrow(const void* data, const Shape& shape, DType dtype) {
  const size_t bytes = static_cast<size_t>(shape.numel()) * element_size(dtype);
  return {std::make_shared<Storage>(const_cast<void*>(data), bytes, Device::cpu(), nullptr), dtype, shape,
          contiguous_strides(shape)};
}

void* Array::data() const {
  if (storage_ == nullptr || storage_->data() == nullptr) return nullptr;
  return storage_->data() + static_cast<size_t>(offset_) * element_size(dtype_);
}

bool Array::is_contiguous() const { return has_strides(*this, contiguous_strides(shape_)); }
bool Array::is_channels_last() const { return rank() == 4 && has_strides(*this, channels_last_strides(shape_)); }
bool Array::is_dense() const { return has_strides(*this, dense_strides_like(shape_, strides_)); }

bool Array::is_broadcast() const {
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape_[dim] > 1 && strides_[dim] == 0) return numel() > 0;
  }
  return false;
}

Array Array::as_strided(const Shape& shape, const Shape& strides, int64_t offset) const {
  return {storage_, dtype_, shape, strides, offset};
}

Array Array::narrow(int dim, int64_t start, int64_t length, int64_t step) const {
  Array view = *this;
  view.offset_ += start * strides_[dim];
  view.shape_[dim] = length;
  if (length > 1) view.strides_[dim] *= step;
  return view;
}

Array Array::select(int dim, int64_t index) const {
  return as_strided(with_erased(shape_, dim), with_erased(strides_, dim), offset_ + index * strides_[dim]);
}

Array Array::transpose(int dim0, int dim1) const {
  Array view = *this;
  std::swap(view.shape_[dim0], view.shape_[dim1]);
  std::swap(view.strides_[dim0], view.strides_[dim1]);
  return view;
}

Array Array::permute(const Shape& order) const {
  Array view = *this;
  for (int dim = 0; dim < rank(); ++dim) {
    view.shape_[dim] = shape_[order[dim]];
    view.strides_[dim] = strides_[order[dim]];
  }
  return view;
}

Array Array::unsqueeze(int dim) const {
  const int64_t stride = dim < rank() ? strides_[dim] * std::max<int64_t>(shape_[dim], 1) : 1;
  return as_strided(with_inserted(shape_, dim, 1), with_inserted(strides_, dim, stride), offset_);
}

Array Array::expand(const Shape& shape) const {
  if (shape == shape_) return *this;
  Shape strides = filled_shape(shape.size(), 0);
  const int added = shape.size() - rank();
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape_[dim] == shape[dim + added]) strides[dim + added] = strides_[dim];
  }
  return as_strided(shape, strides, offset_);
}

std::optional<Array> Array::try_view(const Shape& shape) const {
  if (is_contiguous()) return as_strided(shape, contiguous_strides(shape), offset_);

  // From the innermost dimension out, each new size must be cut from one run of evenly spaced elements.
  Shape strides = shape;
  int source = rank() - 1;
  int64_t run = 1;
  int64_t step = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    for (; run % shape[dim] != 0; --source) {
      if (shape_[source] == 1) continue;
      if (run == 1) step = strides_[source];
      if (strides_[source] != run * step) return std::nullopt;
      run *= shape_[source];
    }
    strides[dim] = step;
    run /= shape[dim];
    step *= shape[dim];
  }
  return as_strided(shape, strides, offset_);
}

}  // namespace tessera::detail
