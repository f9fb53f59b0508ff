#pragma once

// Random combinations of every distributed feature, with the model, optimizer, scaler and data of each.

#include <array>
#include <random>
#include <utility>

#include "data/batch.h"
#include "distributed/parallel.h"
#include "nn/models/vit.h"
#include "optim/grad_scaler.h"
#include "tools/trainer/options.h"

namespace tessera::test::combinations {

inline constexpr int64_t overflowing_step = 1;

/// Unlike the standard distributions, the same with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool flip() { return between(0, 1) == 1; }
  template <class T, size_t N>
  T pick(const std::array<T, N>& choices) {
    return choices.at(between(0, N - 1));
  }

 private:
  std::mt19937_64 engine_;
};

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
  bool rmsprop = false;  ///< It overrides `adam`.
  optim::StepOptions step;
  bool overflows = false;    ///< In the second step, for one sample.
  bool accumulates = false;  ///< A step adds up two batches, the first under `no_sync`.
  bool reloads = false;      ///< Weights and optimizer state are saved and loaded between steps.

  int ranks() const { return mesh.data * mesh.tensor * mesh.pipeline * mesh.context; }
};

/// With data, tensor and pipeline axes, which suit any model.
Combination draw(uint64_t seed);
/// With every schedule, and the axes that need a decoder too.
Combination draw_on_all_axes(uint64_t seed, int most_ranks, bool has_experts);
/// The first seed of a slow case, and the end. TESSERA_TEST_SEEDS, as "FIRST END", replaces `usual`.
std::pair<int, int> slow_seeds(const char* usual);
/// The mesh, its options, the micro-batches and recomputation.
std::string describe_layout(const Combination& drawn);
std::string describe(const Combination& drawn);

train::Precision trainer_precision(const Precision& drawn);
bool has_half_weights(const Precision& drawn);

std::unique_ptr<nn::models::ViT> make_model(const Combination& drawn, Device device);
std::unique_ptr<optim::Optimizer> make_optimizer(const Combination& drawn, const nn::ModuleBase& model);
// The scales grow during the run.
optim::GradScalerOptions loss_scaler_options(const Combination& drawn);
optim::LayerScalerOptions layer_scaler_options(const Combination& drawn);
std::unique_ptr<optim::GradScaler> make_scaler(const Combination& drawn, const nn::ModuleBase& model);

data::Batch global_batch(const Combination& drawn, int64_t number);
/// The last ranks' shares may be short or empty.
data::Batch share_of(const data::Batch& batch, const dist::ProcessGroup& data);
Tensor loss_of(const Tensor& logits, const data::Batch& batch);
Tensor all_weights(const nn::ModuleBase& model);

}  // namespace tessera::test::combinations
