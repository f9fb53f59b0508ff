#pragma once

#include <optional>

#include "../../core/random.h"
#include "../tensor.h"

// These draw as `rand` does. For noise that must not depend on how a batch is split, use `rand_per_sample`.
namespace tessera {

/// What is not set comes from the other tensor.
struct LikeOptions {
  std::optional<DType> dtype{};
  std::optional<Device> device{};
  bool requires_grad = false;
};

Tensor rand_like(const Tensor& other, const LikeOptions& options = {}, Generator& generator = default_generator());
Tensor randn_like(const Tensor& other, const LikeOptions& options = {}, Generator& generator = default_generator());
/// Draws integers uniformly from [low, high), or from [0, high).
Tensor randint_like(const Tensor& other, int64_t low, int64_t high, const LikeOptions& options = {},
                    Generator& generator = default_generator());
Tensor randint_like(const Tensor& other, int64_t high);

/// Draws from a normal distribution for each element of `mean` and `std`, which broadcast. Their gradients are 0;
/// for a differentiable draw, write `mean + std * randn_like(mean)`.
Tensor normal(const TensorOrScalar& mean, const TensorOrScalar& std, Generator& generator = default_generator());

}  // namespace tessera
