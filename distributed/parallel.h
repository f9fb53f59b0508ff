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

/// Computes a scalar mean over a batch, such as the loss, from the model's output.
using LossFunction = std::function<Tensor(const Tensor& output, const data::Batch& batch)>;

struct PassOptions {
  /// The default is the rank's whole batch or, with a pipeline, one micro-batch per stage.
  std::optional<int64_t> micro_batch_size{};
  std::optional<DType> autocast{};  ///< Applies to the model and the loss.
  optim::GradScaler* scaler = nullptr;
  /// Returns the number of terms that the loss averages, as a scalar. Set it if that is not the number of samples.
  std::function<Tensor(const data::Batch&)> loss_terms{};
  /// Runs the model, when there is no pipeline. By default the model is called as an `nn::Module` on `batch[0]`.
  std::function<Tensor(const data::Batch&)> forward{};
  /// Picks the side inputs of an `nn::Segmented` model from a micro-batch. Unlike `forward`, it works in a pipeline.
  /// A loss that the segments compute from them is weighted by samples, unless `loss_terms` is set.
  std::function<std::vector<Tensor>(const data::Batch&)> side_inputs{};
  /// `forward_backward` adds this multiple of the global batch's `nn::BalanceLoss`. With micro-batches or a pipeline it
  /// first counts the routing in a forward pass without gradients. `evaluate` leaves it out.
  double balance_loss = 0;
  /// Returns a bool for each token of a micro-batch, which is false for padding. The balance loss leaves those out.
  std::function<Tensor(const data::Batch&)> token_mask{};
};

/// A model that has been parallelised over a mesh. Keep this object for as long as you use the model. Its methods are
/// collectives, and so are the model's `state_dict` and `load_state_dict` and the optimizer's `step`, `state_dict` and
/// `load_state_dict`. State dicts hold full tensors, and are the same on any layout.
class Parallel {
 public:
  ~Parallel();
  Parallel(Parallel&&) noexcept;
  Parallel& operator=(Parallel&&) noexcept;

  const Mesh& mesh() const;
  nn::ModuleBase& model() const;

  /// Accumulates the gradient of the global batch's mean loss, and returns that loss on every rank. `batch` is this
  /// data-parallel rank's shard. Without a pipeline you may call `loss.backward()` instead, which averages over ranks.
  /// Context ranks are all given the whole sequences, which only this function and `evaluate` split.
  Tensor forward_backward(const data::Batch& batch, const LossFunction& loss, const PassOptions& options = {});

  /// Returns the mean of each function over the global batch, as f64 scalars on every rank, with gradients off.
  /// `loss_terms` weights the first function only.
  std::vector<Tensor> evaluate(const data::Batch& batch, const std::vector<LossFunction>& functions,
                               const PassOptions& options = {});

  /// Runs `passes` and, if the ZeRO stage allows, defers gradient reduction until a later backward pass or step.
  void no_sync(const std::function<void()>& passes);

  // These gather a full copy on every rank.
  /// Returns the parameter in the dtype that the model computes with.
  Tensor full_parameter(const Tensor& parameter) const;
  /// Returns what the optimizer updates: the f32 master of a 16-bit parameter, or else the parameter itself.
  Tensor full_master(const Tensor& parameter) const;
  /// Returns the reduced, unscaled gradient, or an undefined tensor if no rank has one.
  Tensor full_grad(const Tensor& parameter) const;

 private:
  friend struct detail::ParallelAccess;
  explicit Parallel(std::unique_ptr<detail::ParallelState> state);

  std::unique_ptr<detail::ParallelState> state_;
};

/// Shards `model` across the mesh, in place, and moves it to the mesh's device. All ranks start from the first rank's
/// weights. Set the model's dtype and freeze parameters before this call, and create optimizers after it.
[[nodiscard]] Parallel parallelize(nn::ModuleBase& model, const Mesh& mesh, const ParallelOptions& options = {});

}  // namespace dist
}  // namespace tessera
