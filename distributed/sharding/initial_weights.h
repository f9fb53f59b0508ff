#pragma once

#include <optional>
#include <vector>

#include "autograd/parameter/shard.h"
#include "distributed/process_group.h"
#include "nn/module_base.h"

namespace tessera::detail {

/// The first rank's weights, which every rank starts from. Where it has not filled a parameter yet, only the
/// initialiser travels, and each rank creates just its own part.
class InitialWeights {
 public:
  /// A collective. Throws on every rank if their models differ.
  InitialWeights(const nn::ModuleBase& model, dist::ProcessGroup group);

  /// Writes the owned elements of parameter `index`, which is not spread yet. A collective.
  void fill(size_t index, TensorImpl& parameter, const Shard& shard) const;

 private:
  dist::ProcessGroup group_;
  std::vector<std::optional<Initializer>> initializers_;
};

}  // namespace tessera::detail
