#pragma once

#include <cstdint>

#include "dataset.h"

namespace tessera::data {

struct ShapesOptions {
  int64_t train_size = 10000;
  int64_t test_size = 2000;
  uint64_t seed = 0;
};

/// Generates a synthetic dataset in CIFAR-10's format: ten kinds of shape with random colours, sizes, positions and
/// rotations, on noisy backgrounds. An image depends only on the seed, its split and its index.
Splits shapes(const ShapesOptions& options = {});

}  // namespace tessera::data
