#include "autograd/ops/grids.h"

#include <algorithm>
#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

Tensor linspace(Scalar start, Scalar end, int64_t steps, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::f32);
  check_shape("linspace", {require_non_negative("linspace", "steps", steps)}, DType::f64);
  if (dtype == DType::boolean && steps > 1) fail("linspace: bool cannot hold {} evenly spaced values", steps);
  // As in PyTorch, integer results lie between the truncated ends.
  const bool truncates = !is_floating_point(dtype) && dtype != DType::boolean;
  const double first = truncates ? std::trunc(start.to<double>()) : start.to<double>();
  const double last = truncates ? std::trunc(end.to<double>()) : end.to<double>();
  const double step = steps > 1 ? (last - first) / static_cast<double>(steps - 1) : 0;
  // Each half counts from its own end, so both ends are exact.
  const Tensor counts = arange(steps, {.dtype = DType::f64, .device = options.device});
  const Tensor values =
      where(counts < std::max<int64_t>(steps / 2, 1), first + step * counts, last - step * (steps - 1 - counts));
  return values.to(dtype).requires_grad_(options.requires_grad);
}

Tensor detail::rectangular_eye(int64_t rows, int64_t columns, const TensorOptions& options) {
  check_shape("eye", {rows, columns}, options.dtype.value_or(DType::f32));
  const Tensor matrix = zeros({rows, columns}, {.dtype = options.dtype, .device = options.device});
  matrix.diagonal().fill_(1);
  return matrix.requires_grad_(options.requires_grad);
}

std::vector<Tensor> meshgrid(const std::vector<Tensor>& tensors, MeshgridIndexing indexing) {
  if (tensors.empty()) fail("meshgrid: the list of tensors is empty");
  Shape shape;
  for (const Tensor& tensor : tensors) {
    if (array_of(tensor, "meshgrid").rank() > 1) {
      fail("meshgrid: tensor {} has shape {}; each must be a vector or a scalar", shape.size(), tensor.shape());
    }
    if (tensor.dtype() != tensors[0].dtype()) {
      fail("meshgrid: the tensors are {} and {}; convert them to one dtype with to()", tensors[0].dtype(),
           tensor.dtype());
    }
    require_same_device("meshgrid", {tensors[0], tensor});
    shape.push_back(tensor.numel());
  }
  const bool swaps = indexing == MeshgridIndexing::xy && shape.size() > 1;
  std::vector<Tensor> grids;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const Tensor grid = along_dim(tensors[dim], dim, shape.size()).expand(shape);
    grids.push_back(swaps ? grid.transpose(0, 1) : grid);
  }
  return grids;
}

}  // namespace tessera
