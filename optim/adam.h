#pragma once

#include <array>

#include "optimizer.h"

namespace tessera::optim {

struct AdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  std::optional<double> weight_decay{};  ///< The default is 0 for Adam and 0.01 for AdamW.
  /// With c > 0, step t uses max(beta2, 1 - t^-c) as beta2.
  double beta2_growth = 0;
};

/// The Adam optimizer, with weight decay added to the gradient. Its state is step, exp_avg and exp_avg_sq.
class Adam : public Optimizer {
 public:
  using Options = AdamOptions;
  explicit Adam(const ParamGroups& params, const Options& options = {}) : Adam(params, options, false) {}

 private:
  friend class AdamW;
  Adam(const ParamGroups& params, const Options& options, bool decoupled);

  void update_group(const detail::GroupUpdate& group) final;

  Options options_;
  bool decoupled_;
};

/// Adam with decoupled weight decay, which multiplies the weights by 1 - lr * weight_decay.
class AdamW : public Adam {
 public:
  explicit AdamW(const ParamGroups& params, const Options& options = {}) : Adam(params, options, true) {}
};

}  // namespace tessera::optim
