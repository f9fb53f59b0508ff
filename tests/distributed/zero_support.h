#pragma once

// A test of the sharding engine is a script that runs twice: on one rank with no engine, where that rank computes every
// data rank's loss, and on the ranks themselves. What the two runs note must agree.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "distributed/parallel.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "tests/distributed/ranks.h"

namespace tessera::test::zero {

/// Bounds on the norm of the difference over the norm of what is expected.
struct Bounds {
  double value;
  double gradient;
  double update;  ///< Relative to how far the weights have moved.
};

inline constexpr Bounds exact{0, 0, 0};
inline constexpr Bounds f64_bounds{1e-8, 1e-8, 1e-8};
inline constexpr Bounds f32_bounds{1e-4, 1e-2, 1e-2};
inline constexpr Bounds half_bounds{1e-2, 0.1, 0.1};

struct Note {
  std::string name;
  double Bounds::* bound;
  Tensor value;    ///< On the CPU, or undefined.
  Tensor start{};  ///< Of weights.
};

using Notes = std::vector<Note>;
using PerRank = std::function<Tensor(int rank)>;

class Run {
 public:
  /// The baseline, which stands for `ranks` data ranks.
  explicit Run(int ranks) : ranks_(ranks), device_(test::device()) {}
  Run(const dist::ProcessGroup& group, dist::ParallelOptions options)
      : ranks_(group.size()), device_(group.device()), group_(group), options_(std::move(options)) {}

  int ranks() const { return ranks_; }
  int rank() const { return group_ ? group_->rank() : 0; }
  Device device() const { return device_; }
  const dist::ProcessGroup& group() const { return group_.value(); }
  bool is_baseline() const { return !group_; }
  dist::ParallelOptions& options() { return options_; }
  dist::MeshOptions& mesh_options() { return mesh_options_; }
  const Notes& notes() const { return notes_; }

  /// Takes the model over, in place of any earlier one.
  template <class Model>
  Model& spread(const std::shared_ptr<Model>& model) {
    adopt(model);
    return *model;
  }

  /// Notes the mean of the ranks' losses, and adds its gradient.
  void backward(const PerRank& loss_of, optim::GradScaler* scaler = nullptr);
  void no_sync(const std::function<void()>& passes);

  void note(const std::string& name, const Tensor& value);
  /// The ranks' values, joined along dimension 0.
  void note_each(const std::string& name, const PerRank& value_of);
  void note_state(const StateDict& state);
  void note_step(const optim::StepResult& result);
  /// Unscaled. The baseline cannot unscale, so with a scaler pass its scale.
  void note_gradients(double scale = 1);
  void note_weights();

 private:
  void adopt(std::shared_ptr<nn::ModuleBase> model);

  int ranks_;
  Device device_;
  std::optional<dist::ProcessGroup> group_;
  dist::ParallelOptions options_;
  dist::MeshOptions mesh_options_;
  std::shared_ptr<nn::ModuleBase> model_;
  std::optional<dist::Parallel> parallel_;
  StateDict start_;
  Notes notes_;
};

using Script = std::function<void(Run&)>;

Notes on_one_rank(int ranks, const Script& script);
Notes on_group(const dist::ProcessGroup& group, const dist::ParallelOptions& options, const Script& script);

void expect_same(const Notes& actual, const Notes& expected, const Bounds& bounds, const std::string& what);
/// Element by element, and only the weights unless `everything`.
void expect_within(const Notes& actual, const Notes& expected, double rtol, double atol, const std::string& what,
                   bool everything = false);

std::string describe(const dist::ParallelOptions& options);
/// For four ranks: each stage plain, offloaded, and in groups of two with tiny buckets and no overlap.
std::vector<dist::ParallelOptions> layouts();
/// Runs the script on four ranks in each layout.
void require_as_one_rank(const Script& script, const Bounds& bounds = f64_bounds,
                         const std::vector<dist::ParallelOptions>& all = layouts());

/// Normal values that depend on `seed` alone.
Tensor noise(const Shape& shape, uint64_t seed, const TensorOptions& options);

struct Block : nn::Module {
  nn::Linear& up = add<nn::Linear>("up", 5, 13);
  nn::Linear& down = add<nn::Linear>("down", 13, 5);

  Tensor forward(const Tensor& x) override { return x + down(tanh(up(x))); }
};

/// Its sizes divide by no number of ranks, and it has a scalar, an empty tensor and weights outside its units.
struct Net : nn::Module {
  Net();

  Tensor& gain = parameter("gain", full({}, 1.5));
  Tensor& mix = parameter("mix", Shape{5, 5});
  Tensor& nothing = parameter("nothing", Shape{0, 3});
  nn::ModuleList<Block>& blocks = add<nn::ModuleList<Block>>("blocks");
  nn::Linear& head = add<nn::Linear>("head", 5, 5);

  /// What runs between `mix` and `head`; by default the four blocks in order.
  std::function<Tensor(Net&, const Tensor&)> body;
  int rank = 0;  ///< Whose samples are running.

  Tensor forward(const Tensor& x) override;
  Tensor run_blocks(Tensor x, const std::vector<int>& indices) const;
  /// Of fresh samples for each `batch` and rank.
  PerRank loss(int batch, double factor = 1);
};

/// From a fixed seed. A 16-bit one has masters.
std::shared_ptr<Net> make_net(DType dtype = DType::f64);

/// Steps on batches [first, last), noting gradients and norms, and then the weights.
void train(Run& run, Net& net, optim::Optimizer& optimizer, int first, int last,
           const optim::StepOptions& options = {.clip_norm = 0.5});
/// Spreads the net, and trains it with AdamW for three steps.
void spread_and_train(Run& run, const std::shared_ptr<Net>& net);

}  // namespace tessera::test::zero
