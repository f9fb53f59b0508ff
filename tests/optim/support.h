#pragma once

#include <memory>
#include <string>
#include <vector>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "tests/support/tensors.h"

namespace tessera::test {

/// Linear layers fc1, fc2, ... of the given widths, with tanh between, from a fixed seed.
inline std::unique_ptr<nn::Sequential> make_mlp(const std::vector<int64_t>& widths, Device on = device()) {
  manual_seed(1);
  auto model = std::make_unique<nn::Sequential>();
  for (size_t layer = 1; layer < widths.size(); ++layer) {
    if (layer > 1) model->append<nn::Tanh>();
    model->push_back(std::make_shared<nn::Linear>(widths[layer - 1], widths[layer]), "fc" + std::to_string(layer));
  }
  model->to(on);
  return model;
}

/// Normal values that depend on `seed` alone.
inline Tensor normal_noise(const Shape& shape, uint64_t seed, Device on = device()) {
  Generator generator(seed);
  return randn(shape, {.device = on}, generator);
}

/// A copy of all the values, as one f64 vector on the CPU.
inline Tensor joined(const StateDict& state) {
  std::vector<Tensor> parts;
  for (const auto& entry : state) parts.push_back(entry.second.detach().cpu().to(DType::f64).flatten());
  return cat(parts);
}

/// Copies, by name.
inline StateDict gradients_of(const nn::ModuleBase& model) {
  StateDict gradients;
  for (const auto& [name, parameter] : model.named_parameters()) gradients[name] = parameter.grad().clone();
  return gradients;
}

}  // namespace tessera::test
