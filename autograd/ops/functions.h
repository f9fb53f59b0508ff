#pragma once

#include <initializer_list>
#include <optional>
#include <tuple>
#include <vector>

#include "../tensor.h"
#include "elementwise.h"

// Free functions that stand for the methods of the same names, where the contracts are. Each is a template because an
// ordinary function then wins a tie: a program that has its own `mean(const Tensor&)` keeps calling that.
namespace tessera {

// clang-format off

// Reductions and scans

template <class = void> Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.sum(dims, keepdim);
}
template <class = void> Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.mean(dims, keepdim);
}
template <class = void> Tensor prod(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.prod(dims, keepdim);
}
template <class = void> Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.logsumexp(dims, keepdim);
}
template <class = void> Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.amax(dims, keepdim);
}
template <class = void> Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.amin(dims, keepdim);
}
template <class = void> Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.any(dims, keepdim);
}
template <class = void> Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false) {
  return x.all(dims, keepdim);
}
template <class = void> Tensor var(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {}) {
  return x.var(dims, options);
}
template <class = void> Tensor std(const Tensor& x, const Dims& dims = {}, const VarianceOptions& options = {}) {
  return x.std(dims, options);
}
template <class = void> Tensor max(const Tensor& x) { return x.max(); }
template <class = void> ValuesAndIndices max(const Tensor& x, int64_t dim, bool keepdim = false) {
  return x.max(dim, keepdim);
}
template <class = void> Tensor min(const Tensor& x) { return x.min(); }
template <class = void> ValuesAndIndices min(const Tensor& x, int64_t dim, bool keepdim = false) {
  return x.min(dim, keepdim);
}
template <class = void> Tensor median(const Tensor& x) { return x.median(); }
template <class = void> ValuesAndIndices median(const Tensor& x, int64_t dim, bool keepdim = false) {
  return x.median(dim, keepdim);
}
template <class = void> Tensor argmax(const Tensor& x, std::optional<int64_t> dim = {}, bool keepdim = false) {
  return x.argmax(dim, keepdim);
}
template <class = void> Tensor argmin(const Tensor& x, std::optional<int64_t> dim = {}, bool keepdim = false) {
  return x.argmin(dim, keepdim);
}
template <class = void> ValuesAndIndices topk(const Tensor& x, int64_t k, int64_t dim = -1, bool largest = true) {
  return x.topk(k, dim, largest);
}
template <class = void> ValuesAndIndices sort(const Tensor& x, int64_t dim = -1, bool descending = false) {
  return x.sort(dim, descending);
}
template <class = void> Tensor argsort(const Tensor& x, int64_t dim = -1, bool descending = false) {
  return x.argsort(dim, descending);
}
template <class = void> Tensor cumsum(const Tensor& x, int64_t dim) { return x.cumsum(dim); }
template <class = void> Tensor cumprod(const Tensor& x, int64_t dim) { return x.cumprod(dim); }
template <class = void> ValuesAndIndices cummax(const Tensor& x, int64_t dim) { return x.cummax(dim); }
template <class = void> ValuesAndIndices cummin(const Tensor& x, int64_t dim) { return x.cummin(dim); }
template <class = void>
Tensor diff(const Tensor& x, int64_t n = 1, int64_t dim = -1, const Tensor& prepend = {}, const Tensor& append = {}) {
  return x.diff(n, dim, prepend, append);
}

// Searching and counting

template <class = void> Tensor nonzero(const Tensor& x) { return x.nonzero(); }
template <class = void> Tensor argwhere(const Tensor& x) { return x.argwhere(); }
template <class = void> Tensor unique(const Tensor& x) { return x.unique(); }
template <class = void> std::tuple<Tensor, Tensor, Tensor> unique(const Tensor& x, const UniqueOptions& options) {
  return x.unique(options);
}
template <class = void> Tensor unique_consecutive(const Tensor& x) { return x.unique_consecutive(); }
template <class = void>
std::tuple<Tensor, Tensor, Tensor> unique_consecutive(const Tensor& x, const UniqueOptions& options) {
  return x.unique_consecutive(options);
}
template <class = void> Tensor bincount(const Tensor& x, const Tensor& weights = {}, int64_t minlength = 0) {
  return x.bincount(weights, minlength);
}
template <class = void> Tensor histc(const Tensor& x, int64_t bins = 100, double min = 0, double max = 0) {
  return x.histc(bins, min, max);
}

// Shapes

template <class = void> Tensor reshape(const Tensor& x, const Shape& shape) { return x.reshape(shape); }
template <class = void> Tensor flatten(const Tensor& x, int64_t start_dim = 0, int64_t end_dim = -1) {
  return x.flatten(start_dim, end_dim);
}
template <class = void> Tensor squeeze(const Tensor& x, const Dims& dims = {}) { return x.squeeze(dims); }
template <class = void> Tensor unsqueeze(const Tensor& x, int64_t dim) { return x.unsqueeze(dim); }
template <class = void> Tensor transpose(const Tensor& x, int64_t dim0, int64_t dim1) {
  return x.transpose(dim0, dim1);
}
template <class = void> Tensor permute(const Tensor& x, const Dims& order) { return x.permute(order); }
template <class = void> std::vector<Tensor> unbind(const Tensor& x, int64_t dim = 0) { return x.unbind(dim); }
template <class = void> std::vector<Tensor> tensor_split(const Tensor& x, int64_t sections, int64_t dim = 0) {
  return x.tensor_split(sections, dim);
}
template <class = void>
std::vector<Tensor> tensor_split(const Tensor& x, const std::vector<int64_t>& indices, int64_t dim = 0) {
  return x.tensor_split(indices, dim);
}
template <class = void>
std::vector<Tensor> tensor_split(const Tensor& x, std::initializer_list<int64_t> indices, int64_t dim = 0) {
  return x.tensor_split(indices, dim);
}
template <class = void>
std::vector<Tensor> tensor_split(const Tensor& x, const Tensor& indices_or_sections, int64_t dim = 0) {
  return x.tensor_split(indices_or_sections, dim);
}
template <class = void> Tensor diagonal(const Tensor& x, int64_t offset = 0, int64_t dim1 = 0, int64_t dim2 = 1) {
  return x.diagonal(offset, dim1, dim2);
}
template <class = void> Tensor flip(const Tensor& x, const Dims& dims) { return x.flip(dims); }
template <class = void> Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims = {}) {
  return x.roll(shifts, dims);
}
template <class = void> Tensor tile(const Tensor& x, const Shape& repeats) { return x.tile(repeats); }
template <class = void> Tensor repeat_interleave(const Tensor& x, int64_t repeats, std::optional<int64_t> dim = {}) {
  return x.repeat_interleave(repeats, dim);
}
template <class = void>
Tensor repeat_interleave(const Tensor& x, const Tensor& repeats, std::optional<int64_t> dim = {},
                         std::optional<int64_t> output_size = {}) {
  return x.repeat_interleave(repeats, dim, output_size);
}

// Indexing

template <class = void> Tensor gather(const Tensor& x, int64_t dim, const Tensor& index) {
  return x.gather(dim, index);
}
template <class = void> Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  return x.index_select(dim, index);
}
template <class = void>
Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const TensorOrScalar& source) {
  return x.scatter(dim, index, source);
}
template <class = void> Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  return x.scatter_add(dim, index, source);
}
template <class = void>
Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha = 1) {
  return x.index_add(dim, index, source, alpha);
}
template <class = void> Tensor index_copy(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  return x.index_copy(dim, index, source);
}
template <class = void> Tensor masked_select(const Tensor& x, const Tensor& mask) { return x.masked_select(mask); }
template <class = void> Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source) {
  return x.masked_scatter(mask, source);
}

// Products

template <class = void> Tensor mm(const Tensor& x, const Tensor& other) { return x.mm(other); }
template <class = void> Tensor bmm(const Tensor& x, const Tensor& other) { return x.bmm(other); }
template <class = void> Tensor outer(const Tensor& x, const Tensor& other) { return x.outer(other); }
template <class = void>
Tensor baddbmm(const Tensor& x, const Tensor& batch1, const Tensor& batch2, double beta = 1, double alpha = 1) {
  return x.baddbmm(batch1, batch2, beta, alpha);
}

// Elementwise operations

template <class = void>
Tensor nan_to_num(const Tensor& x, double nan = 0, std::optional<double> posinf = {},
                  std::optional<double> neginf = {}) {
  return x.nan_to_num(nan, posinf, neginf);
}
template <class = void> Tensor bernoulli(const Tensor& x, Generator& generator = default_generator()) {
  return x.bernoulli(generator);
}
template <class = void> Tensor clamp_min(const Tensor& x, const TensorOrScalar& min) { return x.clamp_min(min); }
template <class = void> Tensor clamp_max(const Tensor& x, const TensorOrScalar& max) { return x.clamp_max(max); }
/// Takes tensors as bounds, which broadcast. An element that equals its bound shares the gradient with it.
template <class = void>
Tensor clamp(const Tensor& x, const std::optional<TensorOrScalar>& min, const std::optional<TensorOrScalar>& max = {}) {
  return x.clamp(min, max);
}
template <class = void> Tensor max(const Tensor& x, const Tensor& other) { return maximum(x, other); }
template <class = void> Tensor min(const Tensor& x, const Tensor& other) { return minimum(x, other); }

// clang-format on

}  // namespace tessera
