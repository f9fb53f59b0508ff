#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "core/graph/trace.h"

namespace tessera::detail::graphs {

/// Where a trace's temporaries lie, in one block of memory for each device. Two share bytes only if no step needs
/// both, or if a step may write the one over the other.
struct ArenaLayout {
  explicit ArenaLayout(const Trace& trace);

  std::vector<int64_t> offsets;  ///< By buffer.
  std::vector<std::pair<Device, int64_t>> sizes;
};

/// The memory for the temporaries of one graph's plans, which never run at the same time.
class Arenas {
 public:
  /// At least so many bytes for one replay on the device's current stream. They stay where they are unless they must
  /// grow.
  const Array& reserve(Device device, int64_t bytes);
  /// Gives the memory back to the allocator's cache, until it is next asked for.
  void release();
  /// Each replay takes a turn. The memory is as the previous turn left it if the two numbers are consecutive.
  uint64_t take_turn() { return ++turn_; }

 private:
  struct Arena {
    Stream stream;
    int64_t bytes = 0;
    Array memory{};
    int64_t replays = 0;  ///< Since the memory was last taken.
  };

  std::vector<Arena> arenas_;
  uint64_t turn_ = 0;
};

}  // namespace tessera::detail::graphs
