#pragma once

// Included ahead of the CUDA backend's sources. Every launch takes its stream from `stream_of`, so that is where the
// simulator learns which operation and tensors a kernel belongs to.

#include "core/cuda/runtime/runtime.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {

/// `stream_of(work)`, having described the next launches as those of `work`.
cudaStream_t described_stream(const detail::Launch& work);

}  // namespace tessera::test::simulated

// NOLINTNEXTLINE(readability-identifier-naming): it stands in for a function.
#define stream_of(work) ::tessera::test::simulated::described_stream(work)
