#pragma once

#include <vector>

#include "../nn/module_base.h"

namespace tessera::optim {

struct WeightAverageOptions {
  double decay = 0.999;
};

/// An exponential moving average of a model's parameters, in f32 or wider, starting from their present values. It is a
/// module whose buffers have the parameters' names, so it is saved and loaded as a model is, on any layout. Make it
/// after the model has its device and has been spread over ranks; each rank then keeps only its own part.
class WeightAverage : public nn::ModuleBase {
 public:
  using Options = WeightAverageOptions;
  explicit WeightAverage(const nn::ModuleBase& model, const Options& options = {});

  /// average = decay average + (1 - decay) weights
  void update();
  /// Exchanges the model's weights with the averages: once to evaluate, and again to go on training.
  void swap();

 private:
  std::vector<Tensor> weights_;
  std::vector<Tensor> averages_;
  double decay_;
};

}  // namespace tessera::optim
