#pragma once

// Random combinations of every distributed feature, with the model, optimizer, scaler and data of each.

#include "data/batch.h"
#include "distributed/parallel.h"
#include "nn/models/vit.h"
#include "optim/grad_scaler.h"

namespace tessera::test::combinations {

inline constexpr int64_t overflowing_step = 1;

/// On the relative error of each loss, of each tensor's first gradient, and of the whole update.
struct Bounds {
  double loss;
  double gradient;
  double update;
};

enum class Scaling : uint8_t { none, loss, layers };

struct Precision {
  const char* name;
  DType weights;
  std::optional<DType> autocast;
  Scaling scaling;
  Bounds bounds;
};

struct Combination {
  uint64_t seed = 0;
  dist::MeshOptions mesh;
  dist::ParallelOptions parallel;
  nn::models::ViTOptions model;
  Precision precision{};
  int64_t batch_size = 0;
  std::optional<int64_t> micro_batch_size;
  bool automatic_scales = false;
  bool recomputes = false;
  bool freezes = false;
  bool adam = false;
  optim::StepOptions step;
  bool overflows = false;    ///< In the second step, for one sample.
  bool accumulates = false;  ///< A step adds up two batches, the first under `no_sync`.
  bool reloads = false;      ///< Weights and optimizer state are saved and loaded between steps.

  int ranks() const { return mesh.data * mesh.tensor * mesh.pipeline; }
};

Combination draw(uint64_t seed);
std::string describe(const Combination& drawn);

std::unique_ptr<nn::models::ViT> make_model(const Combination& drawn, Device device);
std::unique_ptr<optim::Optimizer> make_optimizer(const Combination& drawn, const nn::ModuleBase& model);
/// The scales grow during the run.
std::unique_ptr<optim::GradScaler> make_scaler(const Combination& drawn, const nn::ModuleBase& model);

data::Batch global_batch(const Combination& drawn, int64_t number);
/// The last ranks' shares may be short or empty.
data::Batch share_of(const data::Batch& batch, const dist::ProcessGroup& data);
Tensor loss_of(const Tensor& logits, const data::Batch& batch);
Tensor all_weights(const nn::ModuleBase& model);

}  // namespace tessera::test::combinations
