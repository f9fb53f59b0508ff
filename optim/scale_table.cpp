#include "optim/scale_table.h"

#include <algorithm>
#include <cmath>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/dispatch/launch.h"
#include "core/graph/recording.h"
#include "optim/gradient_norms.h"

namespace tessera::detail {
namespace {

std::vector<double> initial_scales(const std::vector<ScaleTable::Layer>& layers) {
  std::vector<double> scales;
  scales.reserve(layers.size());
  for (const ScaleTable::Layer& layer : layers) scales.push_back(layer.scale);
  return scales;
}

/// Unlike a norm, it is the largest of its values for the parts that ranks and micro-batches hold.
Array largest_square(const Array& grad) {
  const Array largest = reduce({.kind = op::Reduce::Kind::max}, map(Fn::abs, {grad}), ~0U, grad.dtype());
  return map(Fn::mul, {largest, largest}, DType::f64, DType::f64);
}

/// One pass, which is enough to find an overflow.
Array squared_norm(const Array& grad) {
  Array square = Array::empty({1}, DType::f64, grad.device());
  launch(op::SquaredNorms{.arrays = {grad.is_dense() ? grad : clone(grad)}, .out = square});
  return square;
}

/// Folds squares into a peak. Ones that do not `count` leave it alone unless they overflowed.
void raise_peak(const Array& peak, const Array& squares, bool counts) {
  const Array largest =
      squares.numel() == 1 ? squares : reduce({.kind = op::Reduce::Kind::max}, squares, ~0U, DType::f64);
  const Array scalar = reshape(largest, {});
  map_into(peak, Fn::maximum, {peak, counts ? scalar : map(Fn::add_product, {-1, scalar, 0})});
}

}  // namespace

ScaleTable::ScaleTable(const optim::GradScalerOptions& loss, std::vector<Layer> layers,
                       const optim::ScalePolicy& layer_policy)
    : loss_is_dynamic_(loss.enabled),
      layers_(std::move(layers)),
      loss_(loss.enabled ? DynamicScales({loss.init_scale}, loss.policy) : DynamicScales({1}, {})),
      layer_scales_(initial_scales(layers_), layer_policy) {
  std::vector<bool> automatic;
  for (const Layer& layer : layers_) {
    automatic.push_back(layer.kind != Kind::given);
    if (!entries_.emplace(layer.scope.get(), automatic.size()).second) {
      fail<InputError>("LayerScaler: '{}' names a shared module that is already listed under another name", layer.name);
    }
  }
  if (std::find(automatic.begin(), automatic.end(), true) != automatic.end()) is_automatic_ = from_vector(automatic);
}

int64_t ScaleTable::entry_of(const Scope* scope) const {
  for (; scope != nullptr && !entries_.empty(); scope = scope->parent.get()) {
    if (const auto listed = entries_.find(scope); listed != entries_.end()) return listed->second;
  }
  return 0;
}

void ScaleTable::declare() {
  if (!graphs::is_recording()) return;
  graphs::track(round_, [&round = *round_](graphs::HostState& host) {
    auto& [phase, copies, peaks] = round;  // A new field does not compile until it is declared here.
    host.updates(phase);
    host.updates(copies);
    host.uses([&round] { return round.copies != nullptr ? &round.copies->full : nullptr; });
    host.uses([&round] { return round.copies != nullptr ? &round.copies->divided : nullptr; });
    host.uses(peaks);
  });
}

ScaleTable::Round& ScaleTable::round(Device device) {
  declare();
  Round& round = *round_;
  if (round.phase != Phase::idle) return round;
  loss_.move_to(device);
  layer_scales_.move_to(device);
  if (is_automatic_.defined()) is_automatic_ = is_automatic_.to(device);
  if (!round.peaks.defined() || round.peaks.device() != device) {
    round = {.copies = nullptr, .peaks = Array::empty({std::ssize(layers_) + 1}, DType::f64, device)};
  }
  const bool divides = gradient_peers_ > 1;
  if (round.copies == nullptr || round.copies->are_in_use() || round.copies->divided.defined() != divides) {
    round.copies = std::make_shared<Copies>(
        Copies{Array::empty_like(round.peaks), divides ? Array::empty_like(round.peaks) : Array()});
  }
  const Copies& copies = *round.copies;
  copy_into(copies.full.narrow(0, 0, 1), array_of(loss_.scales));
  copy_into(copies.full.narrow(0, 1, std::ssize(layers_)), array_of(layer_scales_.scales));
  if (divides) map_into(copies.divided, Fn::div, {copies.full, gradient_peers_});
  fill(round.peaks, -1);
  round.phase = Phase::begun;
  return round;
}

ScaleTable::Kind ScaleTable::kind_of(const Scope* scope) const {
  const int64_t entry = entry_of(scope);
  return entry > 0 ? layers_[static_cast<size_t>(entry - 1)].kind : Kind::given;
}

Array ScaleTable::pick(const Array& scales, const Scope* scope) const {
  const int64_t entry = entry_of(scope);
  return entry > 0 || loss_is_dynamic_ ? scales.select(0, entry) : Array();
}

Array ScaleTable::scale_of(const Scope* scope, Device device) {
  const Copies& now = *round(device).copies;
  return pick(now.divided.defined() ? now.divided : now.full, scope);
}

Array ScaleTable::full_scale_of(const Scope* scope, Device device) { return pick(round(device).copies->full, scope); }

void ScaleTable::observe(const Scope* scope, const Array& grad, bool changes_scale) {
  // A layer can overflow in the gradient that it passes on while those of its own weights, in f32, stay finite. So
  // what crosses between scales is checked; inside a layer, only automatic scales need to look.
  if (layers_.empty() || grad.numel() == 0) return;
  const int64_t entry = entry_of(scope);
  const bool measures = kind_of(scope) != Kind::given && is_low_precision(grad.dtype());
  if (!measures && !changes_scale) return;
  const Array square = measures ? largest_square(grad) : squared_norm(grad);
  const Array& seen = round(grad.device()).peaks;
  raise_peak(seen.select(0, entry), to_device(square, seen.device()), measures);
}

void ScaleTable::note_step(const std::vector<Tensor>& parameters, const Array& squared_norms) {
  const Array& seen = round(squared_norms.device()).peaks;
  const Array squares = to_device(squared_norms, seen.device());
  const auto entry_at = [&](size_t index) {
    const auto& leaf = impl_of(parameters[index]).leaf;
    return entry_of(leaf != nullptr ? leaf->scope.get() : nullptr);
  };
  for (size_t first = 0, last = 0; first < parameters.size(); first = last) {
    while (last < parameters.size() && entry_at(last) == entry_at(first)) ++last;
    raise_peak(seen.select(0, entry_at(first)),
               squares.narrow(0, static_cast<int64_t>(first), static_cast<int64_t>(last - first)), false);
  }
  if (!layers_.empty()) {
    // The norms are already global, but what was observed is not. Collectives need not pass NaN on.
    map_into(seen, Fn::where, {map(Fn::is_finite, {seen}), seen, HUGE_VAL});
    for (Group* group : groups_of(parameters)) group->all_reduce(seen, Group::Combine::max);
  }
  round_->phase = Phase::stepped;
}

void ScaleTable::update() {
  declare();
  if (round_->phase != Phase::stepped)
    fail("update: no step has been taken since the last update; call scaler.step(optimizer) first");
  const DetectAnomalyGuard overflows_are_expected(false);
  const Tensor seen = wrap(round_->peaks);
  const Tensor overflowed = logical_not(isfinite(seen));
  if (loss_is_dynamic_) loss_.update(overflowed.slice(0, 0, 1));
  if (!layers_.empty()) {
    const Tensor before = is_automatic_.defined() ? layer_scales_.scales.clone() : Tensor();
    layer_scales_.update(overflowed.slice(0, 1));
    if (is_automatic_.defined()) {
      const Tensor chosen = scales_from_ranges(before, seen.slice(0, 1), overflowed.slice(0, 1), layer_scales_.policy);
      layer_scales_.scales.copy_(where(is_automatic_, chosen, layer_scales_.scales));
    }
  }
  round_->phase = Phase::idle;
}

StateDict ScaleTable::layer_scales() const {
  StateDict scales;
  int64_t index = 0;
  for (const Layer& layer : layers_) scales[layer.name] = layer_scales_.scales[index++].clone();
  return scales;
}

std::vector<std::string> ScaleTable::layer_prefixes() const {
  std::vector<std::string> prefixes;
  prefixes.reserve(layers_.size());
  for (const Layer& layer : layers_) prefixes.push_back(join_path("layers", layer.name) + ".");
  return prefixes;
}

StateDict ScaleTable::state_dict() const {
  StateDict state;
  if (loss_is_dynamic_) loss_.save(state, {""});
  layer_scales_.save(state, layer_prefixes());
  return state;
}

void ScaleTable::load_state_dict(const StateDict& state) {
  StateReader reader(state);
  DynamicScales loss = loss_is_dynamic_ ? loss_.loaded(reader, {""}) : loss_;
  DynamicScales layers = layer_scales_.loaded(reader, layer_prefixes());
  reader.require_all_taken();
  loss_ = std::move(loss);
  layer_scales_ = std::move(layers);
  round_->phase = Phase::idle;
}

}  // namespace tessera::detail
