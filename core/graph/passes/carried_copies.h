#pragma once

#include <optional>
#include <vector>

#include "core/graph/arena.h"
#include "core/portable/error_word.h"

// A step under autocast rounds each weight to 16 bits, and ends by updating that weight. The update can write the copy
// for the next replay as it goes, which saves a launch and a read of the weight.
//
// Invariant: between replays a carried buffer equals its weight, converted. An update changes both or, when skipped,
// neither. Whatever else may break that shows in the weight's version or in the arena's turn, and the copy is then made
// again before the next replay. A weight that is moved or replaced has the step recorded again.
namespace tessera::detail::graphs {

class CarriedCopies {
 public:
  /// The trace is optimised, and outlives this.
  explicit CarriedCopies(const Trace& trace);

  /// Makes the copies that may be stale. Every replay calls it once, when it has borrowed its memory and so has
  /// advanced by one the version of each storage that it writes.
  void refresh(Arenas& arenas);

 private:
  struct Copy {
    Launch work;
    std::weak_ptr<Storage> weight;
    uint64_t version = 0;
  };

  std::vector<Copy> copies_;
  std::optional<uint64_t> turn_;
  ErrorWord host_errors_;
};

}  // namespace tessera::detail::graphs
