#pragma once

#include <cstdint>
#include <string_view>

#include "core/dtype.h"
#include "core/shape.h"

// Arithmetic on shapes and strides. Functions that take `op` check users' input, and name `op` in their errors.
namespace tessera::detail {

Shape filled_shape(int rank, int64_t value);
Shape with_inserted(const Shape& shape, int dim, int64_t value);
Shape with_erased(const Shape& shape, int dim);
Shape with_size(Shape shape, int dim, int64_t size);

Shape contiguous_strides(const Shape& shape);
Shape channels_last_strides(const Shape& shape);
/// Dimensions from the outermost in memory to the innermost. Those of size 1 or stride 0 keep their places.
Shape memory_order(const Shape& shape, const Shape& strides);
/// Dense strides with the given order of dimensions, outermost first.
Shape strides_in_order(const Shape& shape, const Shape& order);
/// Dense strides in the memory order of `strides`.
Shape dense_strides_like(const Shape& shape, const Shape& strides);
/// The number of elements from the first to the last, gaps included.
int64_t extent_of(const Shape& shape, const Shape& strides);

/// Refuses negative sizes and byte counts that overflow.
void check_shape(std::string_view op, const Shape& shape, DType dtype);
/// Maps a dimension in [-rank, rank) to [0, rank). A scalar counts as having one dimension.
int wrap_dim(std::string_view op, int64_t dim, const Shape& shape);
/// The same for the place of a new dimension, in [-rank - 1, rank].
int wrap_new_dim(std::string_view op, int64_t dim, const Shape& shape);
/// Bit d is set for each listed dimension d; an empty list sets all.
unsigned dim_mask(std::string_view op, const Dims& dims, const Shape& shape);
inline bool has_dim(unsigned mask, int dim) { return ((mask >> static_cast<unsigned>(dim)) & 1U) != 0; }
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
bool broadcasts_to(const Shape& from, const Shape& to);

}  // namespace tessera::detail
