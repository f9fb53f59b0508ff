#include "autograd/leaf_watch.h"

#include "autograd/leaf.h"
#include "autograd/shard.h"
#include "core/graph/recording.h"
#include "core/storage.h"

namespace tessera::detail {
namespace {

bool is_master_current(const TensorImpl& impl) {
  return impl.leaf->master.defined() && impl.leaf->master_version == impl.value.storage()->version();
}

void describe(const TensorImpl& impl, graphs::Fingerprint& state) {
  const LeafState& leaf = *impl.leaf;
  const Shard* shard = leaf.shard.get();
  state.add(impl.requires_grad, impl.unfilled.load(), impl.value.dtype(), leaf.has_grad, leaf.grad_scale.defined(),
            leaf.master.defined(), is_master_current(impl), leaf.grad_hooks.revision(), leaf.ready_hooks.revision(),
            shard != nullptr, shard != nullptr && shard->has_grad);
  for (const Array* array : {&impl.value, &leaf.master, &leaf.grad, &leaf.grad_scale}) state.add_memory(*array);
}

std::function<void()> keep(TensorImpl& impl) {
  const LeafState& leaf = *impl.leaf;
  return
      [&impl, requires_grad = impl.requires_grad, grad = leaf.grad, has_grad = leaf.has_grad, scale = leaf.grad_scale,
       has_master = is_master_current(impl), owns_grad = leaf.shard != nullptr && leaf.shard->has_grad] {
        LeafState& now = *impl.leaf;
        impl.requires_grad = requires_grad;
        now.grad = grad;
        now.has_grad = has_grad;
        now.grad_scale = scale;
        if (has_master) mark_master_current(impl);
        if (now.shard != nullptr) now.shard->has_grad = owns_grad;
      };
}

}  // namespace

void watch_leaf(const std::shared_ptr<TensorImpl>& leaf) {
  TensorImpl& impl = *leaf;
  if (const Shard* shard = shard_of(impl)) {
    if (const auto owner = shard->owner.lock()) owner->join_recording();
  }
  graphs::watch(leaf, [&impl] {
    return graphs::HostState{.describe = [&impl](graphs::Fingerprint& state) { describe(impl, state); },
                             .keep = [&impl] { return keep(impl); }};
  });
}

}  // namespace tessera::detail
