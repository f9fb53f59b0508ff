#pragma once

#include <memory>
#include <vector>

#include "optimizer.h"

namespace tessera::optim {

/// Makes an optimizer for `Combined`.
template <class O>
std::shared_ptr<Optimizer> part(const ParamGroups& params, const typename O::Options& options = {}) {
  return std::make_shared<O>(params, options);
}

/// Several optimizers as one, with one gradient norm, one overflow verdict and one saved state. Its groups are theirs,
/// in order. They must not have stepped, and are not to be used afterwards.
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
