#pragma once

#include <map>
#include <memory>
#include <string>

#include "../nn/module_base.h"
#include "optimizer.h"

namespace tessera {

namespace detail {
class ScaleTable;
struct ScalerAccess;
}  // namespace detail

namespace optim {

/// Controls how a dynamic scale grows and shrinks.
struct ScalePolicy {
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 1000;  ///< The number of consecutive steps without overflow before the scale grows.
  /// The number of overflows before the scale backs off. Each further overflow also backs off, until the scale grows.
  int64_t hysteresis = 2;
  /// Counts only consecutive overflows: a step without overflow resets the count, and so does backing off.
  bool reset_on_clean_step = false;
  double min_scale = 1.18e-38;
  double max_scale = 3.40e38;
};

struct GradScalerOptions {
  double init_scale = 65536;
  ScalePolicy policy{};
  /// If false, the scale is 1 and nothing is checked, so that one loop serves every precision.
  bool enabled = true;
};

/// Dynamic loss scaling, which keeps small f16 gradients from underflowing. No method synchronises with the device.
///
///     scaler.backward(loss);   // once per micro-batch
///     scaler.step(optimizer);  // once per optimizer; skipped on overflow
///     scaler.update();
class GradScaler {
 public:
  using Options = GradScalerOptions;
  explicit GradScaler(const Options& options = {});
  virtual ~GradScaler();
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;

  /// Backpropagates the scaled loss. Gradients stay scaled but record their scale, so steps and clipping can undo it.
  void backward(const Tensor& loss, bool retain_graph = false);
  /// Divides the gradients by their scales, for code that reads or modifies them. `step` does not need it.
  void unscale_(Optimizer& optimizer);
  StepResult step(Optimizer& optimizer, const StepOptions& options = {});
  /// Updates the scales from the steps taken since the last update.
  void update();

  /// Returns a copy of the loss scale, as an f64 scalar.
  Tensor loss_scale() const;

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 protected:
  explicit GradScaler(std::unique_ptr<detail::ScaleTable> table);
  detail::ScaleTable& table() const { return *table_; }

 private:
  friend struct detail::ScalerAccess;
  std::unique_ptr<detail::ScaleTable> table_;
};

struct LayerScalerOptions {
  /// Initial scales by module path. An operation or parameter uses the scale of the nearest listed enclosing module.
  std::map<std::string, double> scales{};
  /// Also gives every other module a scale, chosen at each step from its incoming gradients. Operations between such
  /// layers, such as activations, share the scale of the layer before them.
  bool automatic = false;
  ScalePolicy policy{.growth_interval = 10000, .hysteresis = 1};
  /// The scale of everything outside the listed modules. By default it is fixed at 1.
  std::optional<GradScalerOptions> loss{};
};

/// Keeps a dynamic scale per layer, for models whose gradients span more than f16's range. It works on any model. An
/// overflow anywhere skips the whole step, and lowers the scales of the layers whose gradients overflowed.
class LayerScaler : public GradScaler {
 public:
  using Options = LayerScalerOptions;
  /// Throws InputError for a name that is not a module of `model`.
  LayerScaler(const nn::ModuleBase& model, const Options& options);

  /// Returns copies of the layers' scales, as f64 scalars.
  StateDict layer_scales() const;
};

}  // namespace optim
}  // namespace tessera
