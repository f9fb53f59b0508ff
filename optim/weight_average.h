#pragma once

#include <cstdint>
#include <vector>

#include "../nn/module_base.h"

namespace tessera {

namespace optim {
class WeightAverage;
}  // namespace optim

namespace detail {

/// Makes an average start from the weights as they are now, unless it has been updated or loaded. Not a collective.
void follow_weights(optim::WeightAverage& average);

}  // namespace detail

namespace optim {

struct WeightAverageOptions {
  double decay = 0.999;
};

/// An exponential moving average of a model's parameters, in f32 or wider, starting from their present values. It is a
/// module that is saved and loaded as a model is, on any layout, and its state is a whole state for the model: the
/// averages under every name of each parameter, and the model's own buffers, which loading it therefore sets. Make it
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
  friend void detail::follow_weights(WeightAverage& average);

  std::vector<Tensor> weights_;
  std::vector<Tensor> averages_;
  /// The version that each average's storage has for as long as nothing has updated or loaded it.
  std::vector<uint64_t> initial_versions_;
  double decay_;
};

}  // namespace optim
}  // namespace tessera
