#include "autograd/engine/sequence_split.h"

#include "autograd/engine/tensor_impl.h"
#include "autograd/ops/creation.h"
#include "core/array/geometry.h"

namespace tessera::detail {

SequenceSplit& sequence_split() {
  thread_local SequenceSplit split;
  return split;
}

Tensor token_positions(int64_t count, const TensorOptions& options) {
  const SequenceSplit& split = sequence_split();
  if (!split.is_split(count)) return arange(count, options);
  Tensor positions = arange(split.first, split.first + count, options);
  if (split.checker != nullptr) split.checker->mark(array_of(positions), 0);
  return positions;
}

std::optional<int64_t> token_stride_of_draw(const Shape& shape, int64_t rows, bool ends_in_features) {
  const SequenceSplit& split = sequence_split();
  if (split.ranks == 1) return std::nullopt;
  const Shape strides = contiguous_strides(shape);
  if (split.draw_dim) return strides[*split.draw_dim];
  if (rows == split.count) return strides[0];
  for (int dim = 1; dim < shape.size() - (ends_in_features ? 1 : 0); ++dim) {
    if (shape[dim] == split.count) return strides[dim];
  }
  return std::nullopt;
}

}  // namespace tessera::detail
