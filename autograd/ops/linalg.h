#pragma once

#include <string_view>
#include <vector>

#include "../tensor.h"

namespace tessera {

/// Sums products of floating-point tensors in Einstein's notation, as in `einsum("bij,bjk->bik", {a, b})`. Sizes of 1
/// broadcast, and "..." stands for any dimensions. Among three or more operands, the cheapest product is taken first.
Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands);

/// Returns the norm of order `ord` over `dims`, as `torch.linalg.vector_norm` does. The order may be negative or
/// infinite. Order 0 counts the elements that are not 0, and has no gradient.
Tensor vector_norm(const Tensor& x, double ord = 2, const Dims& dims = {}, bool keepdim = false);

struct SolveTriangularOptions {
  bool upper = false;          ///< Which triangle of `a` is read.
  bool left = true;            ///< If false, it solves X a = b.
  bool unitriangular = false;  ///< Takes the diagonal to be 1.
};

/// Solves a X = b, as `torch.linalg.solve_triangular` does. Batch dimensions broadcast, and autocast does not apply.
Tensor solve_triangular(const Tensor& a, const Tensor& b, const SolveTriangularOptions& options);

}  // namespace tessera
