#include "autograd/parameter/leaf_watch.h"

#include "autograd/parameter/leaf.h"
#include "autograd/parameter/shard.h"
#include "core/array/storage.h"
#include "core/graph/recording.h"

namespace tessera::detail {
namespace {

uint64_t generation_of(const Array& array) { return array.defined() ? array.storage()->generation() : 0; }

bool is_master_current(const TensorImpl& impl) {
  return impl.leaf->master.defined() && impl.leaf->master_version == impl.value.storage()->version();
}

class LeafWatch {
 public:
  explicit LeafWatch(TensorImpl& impl)
      : impl_(impl),
        leaf_(*impl.leaf),
        home_(leaf_.gradient_home.lock()),
        first_grad_(generation_of(leaf_.grad)),
        first_scale_(generation_of(leaf_.grad_scale)),
        first_scale_offset_(leaf_.grad_scale.offset()) {
    if (home_ == nullptr) leaf_.gradient_home = home_ = std::make_shared<GradientHome>();
    if (!home_->buffer.defined() && leaf_.has_grad && !leaf_.grad_is_fixed && leaf_.grad.is_contiguous()) {
      home_->buffer = leaf_.grad;
    }
    home_->is_exposed = false;
    had_home_ = home_->buffer.defined();
  }

  void describe(graphs::Fingerprint& state) const {
    const Shard* shard = leaf_.shard.get();
    state.add(impl_.requires_grad, impl_.unfilled.load(), impl_.value.dtype(), leaf_.has_grad,
              leaf_.grad_scale.defined(), leaf_.master.defined(), is_master_current(impl_), leaf_.grad_hooks.revision(),
              leaf_.ready_hooks.revision(), shard != nullptr, shard != nullptr && shard->has_grad);
    for (const Array* array : {&impl_.value, &leaf_.master, &leaf_.grad, &leaf_.grad_scale}) state.add_memory(*array);
  }

  /// Arrays that the step left alone are left alone by its replays, where they may be other ones.
  std::function<void()> keep() const {
    // A gradient that the step both made and cleared can lie among its temporaries.
    if (!had_home_ && !leaf_.has_grad) home_->buffer = {};
    return [&impl = impl_, put_gradient = keep_gradient(), put_scale = keep_scale(),
            requires_grad = impl_.requires_grad, has_grad = leaf_.has_grad, has_master = is_master_current(impl_),
            owns_grad = leaf_.shard != nullptr && leaf_.shard->has_grad] {
      LeafState& leaf = *impl.leaf;
      if (put_gradient) leaf.grad = put_gradient();
      if (put_scale) leaf.grad_scale = put_scale();
      impl.requires_grad = requires_grad;
      leaf.has_grad = has_grad;
      if (has_master) mark_master_current(impl);
      if (leaf.shard != nullptr) leaf.shard->has_grad = owns_grad;
    };
  }

 private:
  // The home's buffer and a scaler's copies are reused once no gradient needs them, so these do not hold on to them.

  std::function<Array()> keep_gradient() const {
    if (leaf_.grad_is_fixed || generation_of(leaf_.grad) == first_grad_) return nullptr;
    if (leaf_.grad.defined() && leaf_.grad.storage() == home_->buffer.storage())
      return [home = home_] { return home->buffer; };
    return [grad = leaf_.grad] { return grad; };
  }

  std::function<Array()> keep_scale() const {
    const Array& scale = leaf_.grad_scale;
    if (generation_of(scale) == first_scale_ && scale.offset() == first_scale_offset_) return nullptr;
    return [source = std::weak_ptr(scale.storage()), offset = scale.offset()] {
      return source.expired() ? Array() : Array(source.lock(), DType::f64, {}, {}, offset);
    };
  }

  TensorImpl& impl_;
  LeafState& leaf_;
  std::shared_ptr<GradientHome> home_;
  uint64_t first_grad_;
  uint64_t first_scale_;
  int64_t first_scale_offset_;
  bool had_home_ = false;
};

}  // namespace

void watch_leaf(const std::shared_ptr<TensorImpl>& leaf) {
  TensorImpl& impl = *leaf;
  if (const Shard* shard = shard_of(impl)) {
    if (const auto owner = shard->owner.lock()) owner->join_recording();
  }
  graphs::watch(leaf, [&impl] {
    if (impl.leaf == nullptr)
      return graphs::HostState{[&impl](graphs::Fingerprint& now) { now.add(impl.leaf != nullptr); }};
    const auto watch = std::make_shared<const LeafWatch>(impl);
    return graphs::HostState{[watch](graphs::Fingerprint& now) { watch->describe(now); },
                             [watch] { return watch->keep(); }};
  });
}

Array home_of_gradient(const TensorImpl& impl) {
  const std::shared_ptr<GradientHome> home = impl.leaf->gradient_home.lock();
  if (home == nullptr) return {};
  // Eager code never overwrites a gradient that someone has kept.
  if (!graphs::is_recording()) return home->buffer.storage().use_count() == 1 ? home->buffer : Array();
  if (home->is_exposed) return {};
  if (!home->buffer.defined()) {
    home->buffer = Array::empty(impl.value.shape(), compute_type(impl.value.dtype()), impl.value.device());
  }
  return home->buffer;
}

void note_exposed_gradient(const LeafState& leaf) {
  if (const auto home = leaf.gradient_home.lock(); home != nullptr && graphs::is_recording()) home->is_exposed = true;
}

}  // namespace tessera::detail
