#pragma once

#include <string>

#include "core/dispatch/kernel_cache.h"

namespace tessera::detail::cuda {

/// Machine code for a graphs::MapSource's text, from the cache or else from NVRTC. It needs no GPU. `architecture` is
/// the compute capability without its dot, such as 90.
std::string compile_map(const std::string& source, int architecture, const KernelCache& cache);

}  // namespace tessera::detail::cuda
