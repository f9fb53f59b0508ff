#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "../tensor.h"

// Moving dimensions and elements about, under NumPy's and PyTorch's names.
namespace tessera {

// These return views.

/// Moves each dimension of `source` to its place in `destination`. The others keep their order.
Tensor movedim(const Tensor& x, const Dims& source, const Dims& destination);
inline Tensor swapaxes(const Tensor& x, int64_t dim0, int64_t dim1) { return x.transpose(dim0, dim1); }
inline Tensor broadcast_to(const Tensor& x, const Shape& shape) { return x.expand(shape); }
/// Expands all the tensors to their common shape.
std::vector<Tensor> broadcast_tensors(const std::vector<Tensor>& tensors);

/// `vsplit`, `hsplit` and `dsplit` cut dimension 0, 1 or 2 into equal sections, or before each of `indices`. `hsplit`
/// also takes a vector.
std::vector<Tensor> vsplit(const Tensor& x, int64_t sections);
std::vector<Tensor> hsplit(const Tensor& x, int64_t sections);
std::vector<Tensor> dsplit(const Tensor& x, int64_t sections);
std::vector<Tensor> vsplit(const Tensor& x, const std::vector<int64_t>& indices);
std::vector<Tensor> hsplit(const Tensor& x, const std::vector<int64_t>& indices);
std::vector<Tensor> dsplit(const Tensor& x, const std::vector<int64_t>& indices);
// Without these, `{2}` would be taken for a number of sections.
inline std::vector<Tensor> vsplit(const Tensor& x, std::initializer_list<int64_t> indices) {
  return vsplit(x, std::vector(indices));
}
inline std::vector<Tensor> hsplit(const Tensor& x, std::initializer_list<int64_t> indices) {
  return hsplit(x, std::vector(indices));
}
inline std::vector<Tensor> dsplit(const Tensor& x, std::initializer_list<int64_t> indices) {
  return dsplit(x, std::vector(indices));
}

// These return copies.

/// Concatenates along dimension 0. A vector becomes a row.
Tensor vstack(const std::vector<Tensor>& tensors);
/// Concatenates along dimension 1, or vectors end to end.
Tensor hstack(const std::vector<Tensor>& tensors);
/// Concatenates along dimension 2. A vector [N] becomes [1, N, 1], and a matrix [N, M, 1].
Tensor dstack(const std::vector<Tensor>& tensors);
/// Concatenates along dimension 1. A vector becomes a column.
Tensor column_stack(const std::vector<Tensor>& tensors);
/// Returns a row for each way to take one element from each vector. The last vector varies fastest.
Tensor cartesian_prod(const std::vector<Tensor>& vectors);

/// `flipud` reverses dimension 0, and `fliplr` dimension 1.
Tensor flipud(const Tensor& x);
Tensor fliplr(const Tensor& x);
/// Turns `k` quarters from the first of two dimensions towards the second.
Tensor rot90(const Tensor& x, int64_t k = 1, const Dims& dims = {0, 1});
/// Interleaves `groups` groups of the channels of x [N, C, ...].
Tensor channel_shuffle(const Tensor& x, int64_t groups);

/// Picks elements by their row-major positions. Negative ones count from the end.
Tensor take(const Tensor& x, const Tensor& index);
/// Like `gather`, but the other dimensions broadcast, and negative indices count from the end. Without `dim`, both
/// tensors are flattened.
Tensor take_along_dim(const Tensor& x, const Tensor& index, std::optional<int64_t> dim = {});

/// Returns the rows and columns [2, count] of the elements that `tril` or `triu` keeps, in row-major order.
Tensor tril_indices(int64_t rows, int64_t columns, int64_t offset = 0, const TensorOptions& options = {});
Tensor triu_indices(int64_t rows, int64_t columns, int64_t offset = 0, const TensorOptions& options = {});

}  // namespace tessera
