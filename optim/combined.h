#pragma once

#include <memory>
#include <vector>

#include "optimizer.h"

namespace tessera::optim {

/// Several optimizers as one, with one gradient norm, one overflow verdict and one saved state. Its groups are theirs,
/// in order. They must not have stepped, and are not to be used afterwards.
///
///     optim::Combined optimizer({std::make_shared<optim::Muon>(matrices), std::make_shared<optim::AdamW>(rest)});
class Combined final : public Optimizer {
 public:
  explicit Combined(std::vector<std::shared_ptr<Optimizer>> parts);

 private:
  void update_group(const detail::GroupUpdate& group) override;

  std::vector<std::shared_ptr<Optimizer>> parts_;
};

}  // namespace tessera::optim
