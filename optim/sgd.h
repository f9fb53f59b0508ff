#pragma once

#include "optimizer.h"

namespace tessera::optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// Stochastic gradient descent: g += weight_decay w; v = momentum v + g; w -= lr v. With Nesterov momentum the last
/// step is w -= lr (g + momentum v). Its state is momentum_buffer.
class SGD : public Optimizer {
 public:
  using Options = SGDOptions;
  explicit SGD(const ParamGroups& params, const Options& options = {});

 private:
  void update_group(const detail::GroupUpdate& group) final;

  Options options_;
};

}  // namespace tessera::optim
