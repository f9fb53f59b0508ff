#pragma once

#include "core/backend.h"

namespace tessera::detail::cuda {

/// Backend::capture, as a CUDA graph. The launches' device is current.
std::unique_ptr<Capture> capture_graph(Backend& backend, std::span<const Launch> launches);

}  // namespace tessera::detail::cuda
