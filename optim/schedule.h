#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "optimizer.h"

namespace tessera::optim {

Schedule constant_schedule(double factor = 1);
/// Decays along half a cosine from 1 at step 0 to `end_factor` at `steps`, and then stays there.
Schedule cosine_schedule(int64_t steps, double end_factor = 0);
/// Moves linearly from `start_factor` at step 0 to `end_factor` at `steps`, and then stays there.
Schedule linear_schedule(int64_t steps, double start_factor = 1, double end_factor = 0);
/// Multiplies by `gamma` every `step_size` steps.
Schedule step_schedule(int64_t step_size, double gamma = 0.1);
/// Warms up for `steps` steps, as (step + 1) / steps times `after(0)`. Then follows `after` from its step 0.
Schedule warmup_schedule(int64_t steps, Schedule after = constant_schedule());
/// Follows `first` for `steps` steps, and then `after` from its step 0.
Schedule sequential_schedule(Schedule first, int64_t steps, Schedule after);

/// Sets an optimizer's learning rates from a schedule. The constructor applies step 0. Factors multiply the rates that
/// you last set on the optimizer, not those that another scheduler set. Call `step` after every optimizer step, even a
/// skipped one: counting attempts avoids synchronising with the device.
class LRScheduler {
 public:
  LRScheduler(Optimizer& optimizer, Schedule schedule);

  void step();
  int64_t current_step() const;
  void set_step(int64_t step);

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  /// Expires with this object, because recorded graphs point to it. A copy gets its own token.
  struct Lifetime {
    Lifetime() = default;
    Lifetime(const Lifetime& /*other*/) {}
    Lifetime& operator=(Lifetime other) {
      token.swap(other.token);
      return *this;
    }

    std::shared_ptr<char> token = std::make_shared<char>();
  };

  Lifetime lifetime_;
  Optimizer* optimizer_;
  Schedule schedule_;
  std::vector<double> base_lrs_;
  int64_t step_ = 0;
};

}  // namespace tessera::optim
