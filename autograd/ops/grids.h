#pragma once

#include <concepts>
#include <vector>

#include "../tensor.h"

namespace tessera {

/// Returns `steps` evenly spaced values from `start` to `end`, both included. The default dtype is f32.
Tensor linspace(Scalar start, Scalar end, int64_t steps, const TensorOptions& options = {});

namespace detail {
Tensor rectangular_eye(int64_t rows, int64_t columns, const TensorOptions& options);
}  // namespace detail

/// Returns a matrix with ones on its diagonal. This is a template so that `{}` in `eye(3, {})` stands for options.
template <std::integral Integer>
Tensor eye(int64_t rows, Integer columns, const TensorOptions& options = {}) {
  return detail::rectangular_eye(rows, static_cast<int64_t>(columns), options);
}

/// With `xy`, the first two dimensions of the grid are swapped.
enum class MeshgridIndexing : uint8_t { ij, xy };

/// Expands vectors or scalars to views of one grid, in which result i varies along dimension i.
std::vector<Tensor> meshgrid(const std::vector<Tensor>& tensors, MeshgridIndexing indexing = MeshgridIndexing::ij);

}  // namespace tessera
