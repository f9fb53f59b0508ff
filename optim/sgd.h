#pragma once

#include "optimizer.h"

namespace tessera::optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// g += weight_decay w; v = momentum v + g; w -= lr v, or with Nesterov lr (g + momentum v). State: momentum_buffer.
class SGD : public Optimizer {
 public:
  using Options = SGDOptions;
  explicit SGD(const ParamGroups& params, const Options& options = {});

 private:
  void update_group(const detail::GroupUpdate& group) final;

  Options options_;
};

}  // namespace tessera::optim
