#pragma once

#include <string>

#include "optimizer.h"

namespace tessera {

namespace detail {
struct ParameterSlot;
}  // namespace detail

namespace optim {

/// The elements of one parameter that this rank updates: all of them, or a flat part when the parameter is sharded.
class ParameterUpdate {
 public:
  Tensor weight;  ///< To edit in place or assign to. For a 16-bit parameter it is the f32 master.
  Tensor grad;    ///< Unscaled and clipped. Not to be edited.
  Tensor lr;      ///< An f64 scalar on the device.
  double weight_decay = 0;

  /// Saved state with the shape and type of `weight`, to edit in place. It starts as zeros.
  Tensor state(const std::string& name);
  /// The same for an f64 scalar, such as a step count.
  Tensor scalar_state(const std::string& name);

 private:
  friend class CustomOptimizer;
  detail::ParameterSlot* slot_ = nullptr;
};

/// The base of users' optimizers. Clipping, loss scaling, skipped steps, 16-bit weights and saving work unchanged.
class CustomOptimizer : public Optimizer {
 protected:
  using Optimizer::Optimizer;

  /// Runs without recording history. It should not read tensors on the host, which would make each step wait.
  virtual void update(ParameterUpdate& parameter) = 0;

 private:
  void update_group(const detail::GroupUpdate& group) final;
};

}  // namespace optim
}  // namespace tessera
