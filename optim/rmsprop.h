#pragma once

#include "custom_optimizer.h"

namespace tessera::optim {

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;  ///< The decay of the running averages.
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;  ///< Divides by the gradient's standard deviation instead.
};

/// Divides each gradient by the root of its running mean square. Its state is square_avg and, where the options need
/// them, momentum_buffer and grad_avg.
class RMSprop : public CustomOptimizer {
 public:
  using Options = RMSpropOptions;
  explicit RMSprop(const ParamGroups& params, const Options& options = {});

 private:
  void update(ParameterUpdate& parameter) final;

  Options options_;
};

}  // namespace tessera::optim
