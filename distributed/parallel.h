#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "../data/batch.h"
#include "../nn/module_base.h"
#include "../optim/grad_scaler.h"
#include "mesh.h"
#include "parallel_options.h"

namespace tessera {

namespace detail {
struct ParallelState;
struct ParallelAccess;
}  // namespace detail

namespace dist {

/// The mean of something over a batch, as a scalar, from the model's output for it.
using LossFunction = std::function<Tensor(const Tensor& output, const data::Batch& batch)>;

struct PassOptions {
  std::optional<int64_t> micro_batch_size{};  ///< Unset: the rank's whole share, or with a pipeline one part per stage.
  std::optional<DType> autocast{};            ///< For the model and the loss.
  optim::GradScaler* scaler = nullptr;
  /// How many terms the loss averages, as a scalar, where that is not the number of samples.
  std::function<Tensor(const data::Batch&)> loss_terms{};
  /// Runs the model, without a pipeline. Unset, it is an `nn::Module` and is called with the batch's first tensor.
  std::function<Tensor(const data::Batch&)> forward{};
};

/// A model spread over a mesh. Keep it for as long as the model is used. Its calls are collectives, as are then the
/// model's `state_dict` and `load_state_dict` and the optimizer's `step`, `state_dict` and `load_state_dict`; saved
/// state is whole, and the same on any layout.
class Parallel {
 public:
  ~Parallel();
  Parallel(Parallel&&) noexcept;
  Parallel& operator=(Parallel&&) noexcept;

  const Mesh& mesh() const;
  nn::ModuleBase& model() const;

  /// Adds the gradient of the global batch's mean loss to the parameters, and returns that loss on every rank. `batch`
  /// is this data rank's share. Without a pipeline, `loss.backward()` works too, and averages over the data ranks.
  Tensor forward_backward(const data::Batch& batch, const LossFunction& loss, const PassOptions& options = {});

  /// Without recording history, the mean of each function over the global batch, as f64 scalars on every rank.
  /// `loss_terms` weights the first function only.
  std::vector<Tensor> evaluate(const data::Batch& batch, const std::vector<LossFunction>& functions,
                               const PassOptions& options = {});

  /// Runs `passes` with gradient reduction put off, where the stage allows, until a later backward or step.
  void no_sync(const std::function<void()>& passes);

  // Copies, on every rank.
  /// In the dtype that the model computes with.
  Tensor full_parameter(const Tensor& parameter) const;
  /// What the optimizer updates: the f32 master of a 16-bit parameter, else the parameter.
  Tensor full_master(const Tensor& parameter) const;
  /// Reduced and unscaled; undefined if no rank has one.
  Tensor full_grad(const Tensor& parameter) const;

 private:
  friend struct detail::ParallelAccess;
  explicit Parallel(std::unique_ptr<detail::ParallelState> state);

  std::unique_ptr<detail::ParallelState> state_;
};

/// Spreads `model` over the mesh in place, on the mesh's device, starting from the first rank's weights. Choose its
/// dtype and freeze parameters before this call, and make optimizers after it.
[[nodiscard]] Parallel parallelize(nn::ModuleBase& model, const Mesh& mesh, const ParallelOptions& options = {});

}  // namespace dist
}  // namespace tessera
