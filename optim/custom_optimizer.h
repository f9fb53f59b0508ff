#pragma once

#include <string>

#include "optimizer.h"

namespace tessera {

namespace detail {
struct ParameterSlot;
}  // namespace detail

namespace optim {

/// The elements of one parameter that this rank updates: all of them, or a flat shard if the parameter is sharded.
class ParameterUpdate {
 public:
  Tensor weight;  ///< Modify it in place or assign to it. For a 16-bit parameter it is the f32 master.
  Tensor grad;    ///< The unscaled, clipped gradient. Do not modify it.
  Tensor lr;      ///< An f64 scalar on the device.
  double weight_decay = 0;

  /// Returns saved state with the shape and dtype of `weight`, to modify in place. It starts as zeros.
  Tensor state(const std::string& name);
  /// Returns saved state that is an f64 scalar, such as a step count.
  Tensor scalar_state(const std::string& name);

 private:
  friend class CustomOptimizer;
  detail::ParameterSlot* slot_ = nullptr;
};

/// The base class for your own optimizer. It provides clipping, loss scaling, skipped steps, master weights and saving.
class CustomOptimizer : public Optimizer {
 protected:
  using Optimizer::Optimizer;

  /// Updates one parameter, with gradients off. Avoid reading tensors on the host, which would block every step.
  virtual void update(ParameterUpdate& parameter) = 0;

 private:
  void update_group(const detail::GroupUpdate& group) final;
};

}  // namespace optim
}  // namespace tessera
