#pragma once

#include <memory>
#include <vector>

#include "optimizer.h"

namespace tessera::optim {

/// Creates an optimizer to pass to `Combined`.
template <class O>
std::shared_ptr<Optimizer> part(const ParamGroups& params, const typename O::Options& options = {}) {
  return std::make_shared<O>(params, options);
}

/// Combines several optimizers into one, with one gradient norm, one overflow check and one state dict. Its parameter
/// groups are theirs, in order. The parts must not have stepped yet, and must not be used directly afterwards.
///
///     optim::Combined optimizer({optim::part<optim::Muon>(matrices, {.lr = 0.02}), optim::part<optim::AdamW>(rest)});
class Combined final : public Optimizer {
 public:
  explicit Combined(std::vector<std::shared_ptr<Optimizer>> parts);

 private:
  void update_group(const detail::GroupUpdate& group) override;

  std::vector<std::shared_ptr<Optimizer>> parts_;
};

}  // namespace tessera::optim
