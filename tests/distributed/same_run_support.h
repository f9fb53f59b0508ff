#pragma once

// For the tests that a run is the same on every layout, or is refused.

#include <functional>
#include <memory>
#include <vector>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "data/loader.h"
#include "distributed/parallel.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/sgd.h"
#include "tests/distributed/ranks.h"

namespace tessera::test::same_run {

inline constexpr double rounding = 1e-12;

struct Lambda : nn::Module {
  explicit Lambda(std::function<Tensor(const Tensor&)> given) : function(std::move(given)) {}
  Tensor forward(const Tensor& input) override { return function(input); }

  std::function<Tensor(const Tensor&)> function;
};

/// From 3 features to 4 classes, in f64. Its weights come from the default generator.
inline std::shared_ptr<nn::Sequential> make_net(
    Device device, std::function<Tensor(const Tensor&)> activation = [](const Tensor& x) { return tanh(x); }) {
  auto net = std::make_shared<nn::Sequential>();
  net->append<nn::Linear>(3, 6);
  net->append<nn::Linear>(6, 6);
  net->append<Lambda>(std::move(activation));
  net->append<nn::Linear>(6, 4);
  net->to(DType::f64);
  net->to(device);
  return net;
}

inline dist::Plan plan() { return {{"0", dist::column()}, {"1", dist::row()}}; }

/// Inputs and labels for `make_net`, the same on every rank.
inline std::vector<Tensor> samples(int64_t count) {
  Generator generator(5);
  return {randn({count, 3}, {.dtype = DType::f64}, generator), randint(0, 4, {count}, {}, generator)};
}

inline data::Shard shard_of(const dist::Mesh& mesh) { return {mesh.data().rank(), mesh.data().size()}; }

/// This data rank's share of one global batch.
inline data::Batch share_of(const std::vector<Tensor>& whole, const dist::Mesh& mesh, Device device) {
  return data::DataLoader(data::TensorDataset(whole),
                          {.batch_size = whole[0].size(0), .shard = shard_of(mesh), .device = device})
      .next();
}

inline Tensor class_loss(const Tensor& logits, const data::Batch& batch) { return cross_entropy(logits, batch[1]); }

inline Tensor weights_of(const nn::ModuleBase& model) {
  std::vector<Tensor> all;
  for (const auto& [name, value] : model.state_dict()) all.push_back(value.cpu().flatten());
  return cat(all);
}

inline int ranks_of(const dist::MeshOptions& axes) { return axes.data * axes.tensor * axes.pipeline; }

}  // namespace tessera::test::same_run
