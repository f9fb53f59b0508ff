#pragma once

#include <optional>

#include "../tensor.h"

// Operations on the directions of vectors. They compute 16-bit inputs in f32.
namespace tessera {

struct NormalizeOptions {
  double p = 2;
  Dims dim = 1;
  double eps = 1e-12;
};

/// Divides x by its p-norm along `dim`, or by `eps` where the norm is smaller.
Tensor normalize(const Tensor& x, const NormalizeOptions& options = {});

/// Returns the cosine of the angle between vectors along `dim`. The tensors broadcast, and each norm is at least `eps`.
Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, int64_t dim = 1, double eps = 1e-8);

/// Scales each slice of `v` along `dim` to the norm in `g`, which has size 1 in the other dimensions. With no `dim`, g
/// is a scalar and the norm is that of the whole. `nn::utils::weight_norm` applies this to a module's parameter.
Tensor weight_norm(const Tensor& v, const Tensor& g, std::optional<int64_t> dim = 0);

namespace detail {
/// The `g` for which `weight_norm` returns `v`.
Tensor slice_norms(const Tensor& v, std::optional<int64_t> dim);
}  // namespace detail

}  // namespace tessera
