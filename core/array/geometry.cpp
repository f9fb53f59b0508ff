#include "core/array/geometry.h"

#include <algorithm>
#include <limits>

#include "core/errors/fail.h"

namespace tessera::detail {

Shape filled_shape(int rank, int64_t value) {
  Shape shape;
  for (int dim = 0; dim < rank; ++dim) shape.push_back(value);
  return shape;
}

Shape with_inserted(const Shape& shape, int dim, int64_t value) {
  Shape result = shape;
  result.push_back(value);
  std::rotate(result.begin() + dim, result.end() - 1, result.end());
  return result;
}

Shape with_erased(const Shape& shape, int dim) {
  Shape result;
  for (int kept = 0; kept < shape.size(); ++kept) {
    if (kept != dim) result.push_back(shape[kept]);
  }
  return result;
}

Shape with_size(Shape shape, int dim, int64_t size) {
  shape[dim] = size;
  return shape;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t step = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    strides[dim] = step;
    step *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

Shape channels_last_strides(const Shape& shape) { return strides_in_order(shape, {0, 2, 3, 1}); }

Shape memory_order(const Shape& shape, const Shape& strides) {
  Shape order;
  for (int dim = 0; dim < shape.size(); ++dim) order.push_back(dim);
  const auto has_place = [&](int64_t dim) { return shape[dim] > 1 && strides[dim] != 0; };
  for (int outer = 0; outer < order.size(); ++outer) {
    if (!has_place(order[outer])) continue;
    for (int inner = outer + 1; inner < order.size(); ++inner) {
      if (has_place(order[inner]) && strides[order[inner]] > strides[order[outer]]) {
        std::swap(order[inner], order[outer]);
      }
    }
  }
  return order;
}

Shape strides_in_order(const Shape& shape, const Shape& order) {
  Shape strides = shape;
  int64_t step = 1;
  for (int place = order.size() - 1; place >= 0; --place) {
    strides[order[place]] = step;
    step *= std::max<int64_t>(shape[order[place]], 1);
  }
  return strides;
}

Shape dense_strides_like(const Shape& shape, const Shape& strides) {
  return strides_in_order(shape, memory_order(shape, strides));
}

int64_t extent_of(const Shape& shape, const Shape& strides) {
  int64_t extent = 1;
  for (int dim = 0; dim < shape.size(); ++dim) extent += (shape[dim] - 1) * strides[dim];
  return shape.numel() == 0 ? 0 : extent;
}

void check_shape(std::string_view op, const Shape& shape, DType dtype) {
  auto bytes = static_cast<int64_t>(element_size(dtype));
  for (const int64_t size : shape) {
    if (size < 0) fail("{}: shape {} has a negative size", op, shape);
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) ||
        bytes > std::numeric_limits<int64_t>::max() / 2) {
      fail("{}: shape {} of {} is too large to address", op, shape, dtype);
    }
  }
}

int wrap_dim(std::string_view op, int64_t dim, const Shape& shape) {
  const int rank = std::max(shape.size(), 1);
  if (dim < -rank || dim >= rank) {
    fail("{}: dimension {} is out of range for shape {}; it must be from {} to {}", op, dim, shape, -rank, rank - 1);
  }
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

int wrap_new_dim(std::string_view op, int64_t dim, const Shape& shape) {
  const int rank = shape.size();
  if (rank == Shape::max_rank) fail("{}: shape {} already has the most dimensions that a tensor can have", op, shape);
  if (dim < -rank - 1 || dim > rank) {
    fail("{}: dimension {} is out of range for shape {}; it must be from {} to {}", op, dim, shape, -rank - 1, rank);
  }
  return static_cast<int>(dim < 0 ? dim + rank + 1 : dim);
}

unsigned dim_mask(std::string_view op, const Dims& dims, const Shape& shape) {
  const unsigned all = (1U << static_cast<unsigned>(shape.size())) - 1;
  unsigned mask = 0;
  for (const int64_t dim : dims) {
    const unsigned bit = 1U << static_cast<unsigned>(wrap_dim(op, dim, shape));
    if ((mask & bit) != 0) fail("{}: dimensions {} name one dimension of shape {} twice", op, dims, shape);
    mask |= bit;
  }
  return dims.empty() ? all : mask & all;
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (int dim = 0; dim < shorter.size(); ++dim) {
    int64_t& size = result[dim + result.size() - shorter.size()];
    if (size == 1) size = shorter[dim];
    if (size != shorter[dim] && shorter[dim] != 1) {
      fail("{}: shapes {} and {} do not broadcast; counted from the end, sizes must be equal or 1", op, a, b);
    }
  }
  return result;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.begin(), from.end(), to.end() - from.size(),
                    [](int64_t size, int64_t target) { return size == target || size == 1; });
}

}  // namespace tessera::detail
