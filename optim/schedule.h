#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "optimizer.h"

namespace tessera::optim {

Schedule constant_schedule(double factor = 1);
/// Half a cosine from 1 at step 0 to `end_factor` at `steps`, where it stays.
Schedule cosine_schedule(int64_t steps, double end_factor = 0);
/// A line from `start_factor` at step 0 to `end_factor` at `steps`, where it stays.
Schedule linear_schedule(int64_t steps, double start_factor = 1, double end_factor = 0);
/// Multiplies by `gamma` every `step_size` steps.
Schedule step_schedule(int64_t step_size, double gamma = 0.1);
/// (step + 1) / steps of the first factor of `after`, for `steps` steps; then `after`, counting from 0.
Schedule warmup_schedule(int64_t steps, Schedule after = constant_schedule());
/// `first` for `steps` steps; then `after`, counting from 0.
Schedule sequential_schedule(Schedule first, int64_t steps, Schedule after);

/// Sets an optimizer's rates from a schedule, starting with step 0 now. Its factors multiply the rates that the user
/// last gave the optimizer, whatever another schedule has made of them. Call `step` after each optimizer step, skipped
/// or not: a schedule counts attempts, so it never waits for the device.
class LRScheduler {
 public:
  LRScheduler(Optimizer& optimizer, Schedule schedule);

  void step();
  int64_t current_step() const;
  void set_step(int64_t step);

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  /// Ends with this very object, as recorded steps point to it. A copy gets its own.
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
