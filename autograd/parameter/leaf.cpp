#include "autograd/parameter/leaf.h"

#include <numeric>
#include <tuple>
#include <utility>

#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera::detail {
namespace {

bool has_master(const TensorImpl& impl) { return impl.leaf != nullptr && impl.leaf->master.defined(); }

/// Writes the master if there is one and rounds the value from it, or else writes the value.
template <class Write>
void overwrite(TensorImpl& impl, const Write& write) {
  if (impl.unfilled) {
    impl.value.storage()->acquire();
    if (has_master(impl)) impl.leaf->master.storage()->acquire();
  }
  write(has_master(impl) ? impl.leaf->master : impl.value);
  if (has_master(impl)) {
    copy_into(impl.value, impl.leaf->master);
    mark_master_current(impl);
  }
  if (impl.unfilled) {
    impl.leaf->initializer.reset();
    impl.unfilled = false;
  }
}

Array converted(const Array& source, Device device, DType dtype) { return cast(to_device(source, device), dtype); }

bool is_master_current(const TensorImpl& impl) {
  return has_master(impl) && impl.leaf->master_version == impl.value.storage()->version();
}

}  // namespace

void run_initializer(const Array& out, const Initializer& initializer) {
  if (const auto* constant = std::get_if<Scalar>(&initializer)) {
    fill(out, *constant);
  } else if (out.is_contiguous()) {
    fill_random(out, std::get<op::Random>(initializer));
  } else {
    const Array rows = Array::empty(out.shape(), out.dtype(), out.device());
    run_initializer(rows, initializer);
    copy_into(out, rows);
  }
}

void initialize_owned(const Placement& placement, const Array& owned, Initializer initializer) {
  const Shape strides = contiguous_strides(placement.global_shape);
  for (const Piece& piece : pieces_of(placement, owned)) {
    if (auto* random = std::get_if<op::Random>(&initializer)) {
      random->index_strides = strides;
      random->first_index = std::inner_product(piece.start.begin(), piece.start.end(), strides.begin(), int64_t{0});
    }
    run_initializer(piece.values, initializer);
  }
}

void fill_now(TensorImpl& impl) {
  const std::lock_guard lock(impl.leaf->mutex);
  if (!impl.unfilled) return;
  overwrite(impl, [&](const Array& out) { run_initializer(out, impl.leaf->initializer.value()); });
}

void initialize(TensorImpl& impl, const Initializer& initializer) {
  if (impl.unfilled) {
    impl.leaf->initializer = initializer;
  } else {
    overwrite(impl, [&](const Array& out) { run_initializer(out, initializer); });
  }
}

void load_value(TensorImpl& impl, const Array& source) {
  if (const Shard* shard = shard_of(impl)) {
    take_owned(shard->placement, shard->weight, source);
    return;
  }
  overwrite(impl, [&](const Array& out) { copy_into(out, source); });
}

void retarget(TensorImpl& impl, Device device, DType dtype, bool with_master) {
  with_master = with_master && is_low_precision(dtype);
  const bool fits = impl.value.device() == device && impl.value.dtype() == dtype;
  if (fits && (with_master == has_master(impl) || shard_of(impl) != nullptr)) return;
  graphs::refuse("Module::to", "a replay would not convert the module again; do it before the first step");
  LeafState& leaf = leaf_state(impl);
  if (leaf.shard != nullptr) {
    fail("to: '{}' is already distributed across ranks; choose its device and dtype before parallelize",
         path_of(leaf.scope.get()));
  }

  // Everything that can fail comes before the first change.
  const auto convert = [&](DType target) {
    return impl.unfilled ? Array::unallocated(impl.value.shape(), target, device)
                         : converted(full_precision_value(impl), device, target);
  };
  Array value = convert(dtype);
  Array master = with_master ? convert(DType::f32) : Array();
  const Array grad = leaf.sink->owned();
  auto sink = std::make_shared<LocalSink>(impl, grad.defined() ? converted(grad, device, compute_type(dtype)) : grad,
                                          to_device(leaf.sink->scale(), device));
  impl.value = std::move(value);
  leaf.master = std::move(master);
  replace_sink(impl, std::move(sink));
  mark_master_current(impl);
}

void absorb_edits(const Array& master, const Array& value) {
  const Array edited = to_device(value, master.device());
  const Array unchanged = map(Fn::eq, {cast(master, value.dtype()), edited}, DType::boolean);
  map_into(master, Fn::where, {unchanged, master, edited});
}

const Array& full_precision_value(TensorImpl& impl) {
  if (impl.unfilled) fill_now(impl);
  if (!has_master(impl)) return impl.value;
  const Array& master = impl.leaf->master;
  if (impl.leaf->master_version != impl.value.storage()->version()) {
    absorb_edits(master, impl.value);
    mark_master_current(impl);
  }
  return master;
}

const Array& updatable_value(TensorImpl& impl) {
  if (is_low_precision(impl.value.dtype()) && !has_master(impl)) {
    leaf_state(impl).master = contiguous(full_precision_value(impl), DType::f32);
    mark_master_current(impl);
  }
  return full_precision_value(impl);
}

void mark_master_current(TensorImpl& impl) { impl.leaf->master_version = impl.value.storage()->version(); }

void replace_sink(TensorImpl& impl, std::shared_ptr<GradientSink> sink) {
  impl.leaf->sink = std::move(sink);
  impl.leaf->accumulator.reset();
}

void declare_leaf(const std::shared_ptr<TensorImpl>& leaf) {
  TensorImpl& impl = *leaf;
  if (const Shard* shard = shard_of(impl)) {
    if (const auto owner = shard->owner.lock()) owner->join_recording();
  }
  std::shared_ptr<GradientSink> sink;
  graphs::track(leaf, [&impl, &sink](graphs::HostState& host) {
    if (impl.leaf == nullptr) {
      host.reads([&impl] { return impl.leaf == nullptr; });
      return;
    }
    const LeafState& state = *impl.leaf;
    host.reads([&impl, &state] {
      return std::tuple(impl.unfilled.load(), state.master.defined(), state.shard != nullptr,
                        state.grad_hooks.revision(), state.ready_hooks.revision());
    });
    host.updates(impl.requires_grad);
    host.updates([&impl] { return is_master_current(impl); },
                 [&impl](bool is_current) {
                   if (is_current) mark_master_current(impl);
                 });
    host.uses(impl.value);
    host.uses(state.master);
    sink = state.sink;
  });
  // Tracked under its own lifetime, so that replacing the sink makes the recording stale, and the next one replaces it.
  if (sink != nullptr) graphs::track(sink, [&sink](graphs::HostState& host) { sink->declare(host); });
}

}  // namespace tessera::detail
