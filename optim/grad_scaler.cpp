#include "optim/grad_scaler.h"

#include <algorithm>
#include <utility>

#include "autograd/parameter/shard.h"
#include "nn/module_state.h"
#include "optim/optimizer_state.h"
#include "optim/scale_table.h"

namespace tessera::optim {

using namespace detail;

namespace {

std::vector<ScaleTable::Layer> layers_to_scale(const nn::ModuleBase& model, const LayerScalerOptions& options) {
  std::vector<ScaleTable::Layer> layers;
  layers.reserve(options.scales.size());
  for (const auto& [name, scale] : options.scales) {
    layers.push_back({name, ModuleAccess::state(model.get_submodule(name)).scope, scale, ScaleTable::Kind::given});
  }
  if (!options.automatic) return layers;

  const double start = std::max(std::min(0x1p10, options.policy.max_scale), options.policy.min_scale);
  const auto listed_count = static_cast<std::ptrdiff_t>(layers.size());
  for (const auto& [name, module] : model.named_modules()) {
    const auto& scope = ModuleAccess::state(*module).scope;
    bool is_covered = false;
    for (const Scope* around = scope.get(); around != nullptr; around = around->parent.get()) {
      is_covered |= std::any_of(layers.begin(), layers.begin() + listed_count,
                                [&](const ScaleTable::Layer& layer) { return layer.scope.get() == around; });
    }
    if (is_covered) continue;
    const bool is_layer = module->named_children().empty() && !module->parameters().empty();
    layers.push_back({name, scope, start, is_layer ? ScaleTable::Kind::measured : ScaleTable::Kind::following});
  }
  return layers;
}

}  // namespace

GradScaler::GradScaler(const Options& options)
    : GradScaler(std::make_unique<ScaleTable>(options, std::vector<ScaleTable::Layer>(), ScalePolicy())) {}
GradScaler::GradScaler(std::unique_ptr<ScaleTable> table) : table_(std::move(table)) {}
GradScaler::~GradScaler() = default;

void GradScaler::backward(const Tensor& loss, bool retain_graph) {
  run_backward({loss}, {Tensor()},
               {.retain_graph = retain_graph, .scaling = table_->is_enabled() ? table_.get() : nullptr});
}

void GradScaler::unscale_(Optimizer& optimizer) {
  if (!table_->is_enabled()) return;
  for_each_owner(optimizer.parameters(), &ShardOwner::finish_gradients);
  for (const Tensor& parameter : optimizer.parameters()) {
    if (parameter.requires_grad()) impl_of(parameter).leaf->sink->unscale();
  }
}

StepResult GradScaler::step(Optimizer& optimizer, const StepOptions& options) {
  const MeasuredStep step = OptimizerAccess::step(optimizer, options, table_->is_enabled());
  if (table_->is_enabled()) table_->note_step(optimizer.parameters(), step.squared_norms);
  return step.result;
}

void GradScaler::update() {
  if (table_->is_enabled()) table_->update();
}

Tensor GradScaler::loss_scale() const { return table_->loss_scale(); }
StateDict GradScaler::state_dict() const { return table_->state_dict(); }
void GradScaler::load_state_dict(const StateDict& state) { table_->load_state_dict(state); }

LayerScaler::LayerScaler(const nn::ModuleBase& model, const Options& options)
    : GradScaler(std::make_unique<ScaleTable>(options.loss.value_or(GradScalerOptions{.enabled = false}),
                                              layers_to_scale(model, options), options.policy)) {}

StateDict LayerScaler::layer_scales() const { return table().layer_scales(); }

}  // namespace tessera::optim
