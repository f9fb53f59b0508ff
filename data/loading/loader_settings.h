#pragma once

#include "core/dispatch/replica.h"
#include "data/loader.h"

// What decides which samples each rank gets.
namespace tessera::detail {

/// A shard's samples in a global batch of `global_size`.
LoaderShare::Range range_of_shard(int64_t global_size, data::Shard shard);

/// `options.seed` must be set.
LoaderSettings loader_settings(const data::Dataset& dataset, const data::DataLoaderOptions& options);

}  // namespace tessera::detail
