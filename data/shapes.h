#pragma once

#include <cstdint>

#include "dataset.h"

namespace tessera::data {

struct ShapesOptions {
  int64_t train_size = 10000;
  int64_t test_size = 2000;
  uint64_t seed = 0;
};

/// Draws ten kinds of figure in random colours, sizes, places and tilts on noisy backgrounds. It has CIFAR-10's format
/// and needs no files. An image depends only on the seed, its split and its index.
Splits shapes(const ShapesOptions& options = {});

}  // namespace tessera::data
