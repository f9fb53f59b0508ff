#pragma once

#include "core/dispatch/context.h"

namespace tessera::detail {

/// The calling thread's seed and settings, with allocators and streams of the rank's own.
inline RankState state_for_rank(Device device, int threads) {
  RankState state = context();
  state.resources = Context().resources;
  state.current_streams.clear();
  state.default_device = device;
  state.threads = threads;
  return state;
}

}  // namespace tessera::detail
