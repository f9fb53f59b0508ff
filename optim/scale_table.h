#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "autograd/engine/backward.h"
#include "optim/dynamic_scales.h"

namespace tessera::detail {

/// The scales of a scaler, and what has been seen of the gradients since they last moved. Entry 0 is the loss scale,
/// and entry i + 1 is that of layer i.
class ScaleTable final : public GradientScaling {
 public:
  struct Layer {
    std::string name;
    std::shared_ptr<const Scope> scope;
    double scale;
    Kind kind;
  };

  ScaleTable(const optim::GradScalerOptions& loss, std::vector<Layer> layers, const optim::ScalePolicy& layer_policy);

  bool is_enabled() const { return loss_is_dynamic_ || !layers_.empty(); }

  /// It takes effect when the next round begins.
  void share_among(int ranks) override { gradient_peers_ = ranks; }
  Kind kind_of(const Scope* scope) const override;
  Array scale_of(const Scope* scope, Device device) override;
  Array full_scale_of(const Scope* scope, Device device) override;
  void observe(const Scope* scope, const Array& grad, bool changes_scale) override;

  /// Notes the parameters whose gradients overflowed. With parameters distributed across ranks, all ranks call it
  /// together.
  void note_step(const std::vector<Tensor>& parameters, const Array& squared_norms);
  void update();

  Tensor loss_scale() const { return loss_.scales[0].clone(); }
  StateDict layer_scales() const;
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  /// So that gradients can keep referring to the scales that they were made with. Both are by entry.
  struct Copies {
    Array full;
    Array divided;  ///< By the number of gradient peers; undefined on one.

    bool are_in_use() const { return full.storage().use_count() > 1 || divided.storage().use_count() > 1; }
  };

  enum class Phase : uint8_t { idle, begun, stepped };

  /// What lasts from one update to the next. It keeps its memory where it can, which recorded steps depend on.
  struct Round {
    Phase phase = Phase::idle;
    std::shared_ptr<Copies> copies;
    /// Per entry: the largest square in a 16-bit gradient, -1 for none, and not finite after any overflow.
    Array peaks;
  };

  int64_t entry_of(const Scope* scope) const;
  Array pick(const Array& scales, const Scope* scope) const;
  /// Begun on first use after an update, on the device that the scales then move to.
  Round& round(Device device);
  void declare();
  std::vector<std::string> layer_prefixes() const;

  bool loss_is_dynamic_;
  int gradient_peers_ = 1;
  std::vector<Layer> layers_;
  std::unordered_map<const Scope*, int64_t> entries_;
  DynamicScales loss_;
  DynamicScales layer_scales_;
  Tensor is_automatic_;  ///< Per layer; undefined if none is.
  std::shared_ptr<Round> round_ = std::make_shared<Round>();
};

struct ScalerAccess {
  static ScaleTable& table(const optim::GradScaler& scaler) { return *scaler.table_; }
};

}  // namespace tessera::detail
