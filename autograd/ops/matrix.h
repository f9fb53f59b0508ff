#pragma once

#include <optional>
#include <vector>

#include "../tensor.h"

// Products of vectors and matrices, and matrices made from diagonals or blocks.
namespace tessera {

// Like `matmul`, these take floating-point tensors and follow autocast. They do not broadcast their factors.

/// Multiplies two vectors [K].
Tensor dot(const Tensor& a, const Tensor& b);
/// Multiplies a matrix [N, K] by a vector [K].
Tensor mv(const Tensor& matrix, const Tensor& vector);
/// Computes beta input + alpha a b, for matrices. `input` broadcasts, and with a beta of 0 it is ignored.
Tensor addmm(const Tensor& input, const Tensor& a, const Tensor& b, double beta = 1, double alpha = 1);
Tensor addmv(const Tensor& input, const Tensor& matrix, const Tensor& vector, double beta = 1, double alpha = 1);
/// Sums products over the last dimension of each. The result has the other dimensions of `a`, then those of `b`.
Tensor inner(const Tensor& a, const Tensor& b);
/// Sums products over the last `dims` dimensions of `a` and the first `dims` of `b`.
Tensor tensordot(const Tensor& a, const Tensor& b, int64_t dims = 2);
/// Sums products over the listed dimensions, in pairs. Empty lists give the outer product.
Tensor tensordot(const Tensor& a, const Tensor& b, const Dims& dims_a, const Dims& dims_b);
/// Computes a^T W b + bias for each output, for a [..., A], b [..., B], `weight` [out, A, B] and `bias` [out].
Tensor bilinear(const Tensor& a, const Tensor& b, const Tensor& weight, const Tensor& bias = {});

/// Returns the Kronecker product, in which each element of `a` scales a copy of `b`.
Tensor kron(const Tensor& a, const Tensor& b);
/// Returns cross products along `dim`, by default the first of size 3. The other dimensions broadcast.
Tensor cross(const Tensor& a, const Tensor& b, std::optional<int64_t> dim = {});

/// Returns the sum of a matrix's diagonal.
Tensor trace(const Tensor& x);
/// Makes a diagonal matrix from a vector, or copies a matrix's diagonal. A positive `diagonal` is above the main one.
Tensor diag(const Tensor& x, int64_t diagonal = 0);
/// Turns the last dimension into diagonal matrices, whose rows and columns become dimensions `dim1` and `dim2`.
Tensor diag_embed(const Tensor& x, int64_t offset = 0, int64_t dim1 = -2, int64_t dim2 = -1);
/// Puts matrices along the diagonal of a larger one. A vector or scalar counts as one row.
Tensor block_diag(const std::vector<Tensor>& blocks);

}  // namespace tessera
