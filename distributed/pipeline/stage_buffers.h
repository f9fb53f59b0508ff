#pragma once

#include <functional>
#include <vector>

#include "distributed/parallel/layout.h"
#include "nn/module_state.h"

namespace tessera::detail {

/// The persistent buffers of a model that is cut into stages. Every rank has a copy of each, and the one that is saved
/// is that of the first stage which uses it, so that copy must be the one that a pass changes.
class StageBuffers {
 public:
  StageBuffers() = default;
  /// After the buffers have their placements.
  StageBuffers(const nn::ModuleBase& model, const LayoutMap& layouts, int stages);

  /// Runs `pass`, and then places any tensor that was assigned to a buffer as the buffer was. Throws Error if the pass
  /// has changed a buffer that several stages use.
  void keep_during(const std::function<void()>& pass) const;

 private:
  struct Buffer {
    NamedSlot found;
    Placement placement;
    bool has_several_stages;
  };

  std::vector<Buffer> buffers_;
};

}  // namespace tessera::detail
