#include "autograd/parameter/gradient_sink.h"

#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/array/storage.h"
#include "core/graph/recording.h"

namespace tessera::detail {

std::optional<GradientSink::Buffer> GradientSink::buffer(const Array& scale) {
  if (state_.local.defined()) {
    if (!is_same_scale(scale, state_.scale)) return std::nullopt;
    state_.presence = Presence::present;
    return Buffer{state_.local, true};
  }
  Array reserved = reserved_buffer();
  state_ = {Presence::present, reserved.defined() ? std::move(reserved) : new_buffer(), scale};
  return Buffer{state_.local, false};
}

void GradientSink::add(Array grad, const Array& scale) {
  const DType dtype = compute_type(leaf_.value.dtype());
  grad = to_device(grad, leaf_.value.device());
  if (state_.local.defined()) {
    if (!is_same_scale(scale, state_.scale)) grad = rescale(grad, scale, state_.scale, dtype);
    map_into(state_.local, Fn::add, {state_.local, grad}, dtype);
    state_.presence = Presence::present;
    return;
  }
  Array local = reserved_buffer();
  if (!local.defined() && grad.dtype() == dtype && grad.is_contiguous() && is_sole_owner(grad)) {
    local = std::move(grad);
  } else {
    if (!local.defined()) local = new_buffer();
    copy_into(local, grad);
  }
  state_ = {Presence::present, std::move(local), scale};
}

const Array& GradientSink::owned() const {
  static const Array none;
  return state_.presence == Presence::absent ? none : owned_memory();
}

void GradientSink::unscale() {
  const Array& grad = owned();
  if (grad.defined()) copy_into(grad, rescale(grad, std::exchange(state_.scale, {}), {}, grad.dtype()));
}

void GradientSink::declare(graphs::HostState& host) {
  auto& [presence, local, scale] = state_;  // A new field does not compile until it is declared here.
  host.updates(presence);
  host.updates(local);
  host.updates(scale);
}

Array GradientSink::new_buffer() const {
  return Array::empty(leaf_.value.shape(), compute_type(leaf_.value.dtype()), leaf_.value.device());
}

LocalSink::LocalSink(const TensorImpl& leaf, Array grad, Array scale) : GradientSink(leaf) {
  if (grad.defined()) state() = {Presence::present, std::move(grad), std::move(scale)};
}

Array LocalSink::expose() {
  if (state().local.defined() && graphs::is_recording()) {
    if (const auto recorded = recorded_.lock()) recorded->is_exposed = true;
  }
  return state().local;
}

Array LocalSink::reserved_buffer() {
  const std::shared_ptr<RecordedBuffer> recorded = recorded_.lock();
  if (recorded == nullptr) return {};
  // Eager code never overwrites a gradient that the user has kept.
  if (!graphs::is_recording()) return recorded->array.storage().use_count() == 1 ? recorded->array : Array();
  if (recorded->is_exposed || recorded->is_temporary) return {};
  if (!recorded->array.defined()) recorded->array = new_buffer();
  return recorded->array;
}

void LocalSink::declare(graphs::HostState& host) {
  GradientSink::declare(host);
  std::shared_ptr<RecordedBuffer> recorded = recorded_.lock();
  if (recorded == nullptr) recorded_ = recorded = std::make_shared<RecordedBuffer>();
  const Array& grad = state().local;
  if (!recorded->array.defined() && grad.defined() && grad.is_contiguous()) recorded->array = grad;
  recorded->is_exposed = false;
  if (recorded->array.defined()) recorded->is_temporary = false;
  // The step's launches depend on where the gradient goes, which other recordings can change.
  const auto was_temporary = std::make_shared<bool>(false);
  host.reads([recorded] { return recorded->is_temporary; });
  host.reads([recorded, was_temporary] { return *was_temporary && recorded->array.defined(); });
  host.at_end([&grad, recorded, was_temporary, had_buffer = recorded->array.defined(), elsewhere = Array()]() mutable {
    // A gradient that the step both made and cleared can lie among its temporaries.
    if (grad.defined()) {
      recorded->is_temporary = false;
    } else if (!had_buffer && std::exchange(recorded->array, {}).defined()) {
      recorded->is_temporary = *was_temporary = true;
    }
    // A replay may leave the gradient in other memory, which the recording must then keep alive.
    if (grad.storage() != recorded->array.storage()) elsewhere = grad;
  });
}

bool is_same_scale(const Array& a, const Array& b) { return a.storage() == b.storage() && a.offset() == b.offset(); }

Array rescale(const Array& grad, const Array& from, const Array& to, DType dtype) {
  if (is_same_scale(from, to)) return cast(grad, dtype);
  const auto factor = [&](const Array& scale) {
    return scale.defined() ? Operand(to_device(scale, grad.device())) : Operand(1);
  };
  return map(Fn::mul_ratio, {grad, factor(to), factor(from)}, dtype, promote_types(grad.dtype(), dtype));
}

bool is_sole_owner(const Array& array) {
  return array.storage().use_count() == 1 && array.storage()->bytes() == array.nbytes() && array.is_dense();
}

}  // namespace tessera::detail
