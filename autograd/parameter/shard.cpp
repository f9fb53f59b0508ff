#include "autograd/parameter/shard.h"

#include <algorithm>

#include "core/array/storage.h"
#include "core/errors/fail.h"

namespace tessera::detail {

std::shared_ptr<ShardOwner> owner_of(const TensorImpl& impl) {
  auto owner = impl.leaf->shard->owner.lock();
  if (owner == nullptr) {
    fail(
        "parallelize: '{}' is distributed across ranks, but its dist::Parallel has been destroyed; keep what "
        "parallelize returns while the model is in use",
        path_of(impl.leaf->scope.get()));
  }
  return owner;
}

void for_each_owner(const std::vector<Tensor>& tensors, void (ShardOwner::*method)()) {
  std::vector<std::shared_ptr<ShardOwner>> owners;
  for (const Tensor& tensor : tensors) {
    const TensorImpl& impl = impl_of(tensor);
    if (shard_of(impl) == nullptr || !impl.leaf->is_parameter) continue;
    auto owner = owner_of(impl);
    if (std::find(owners.begin(), owners.end(), owner) == owners.end()) owners.push_back(std::move(owner));
  }
  for (const auto& owner : owners) ((*owner).*method)();
}

const Array& expose_values(const Tensor& tensor, std::string_view op) {
  const TensorImpl& impl = impl_of(tensor, op);
  if (impl.awaits_owner) owner_of(impl)->require_readable(impl.leaf->shard->index);
  const Array& values = array_of(tensor, op);
  // A view of a ZeRO-3 weight does not know its owner, and reading it would start an all-gather on this rank alone.
  if (!impl.awaits_owner && !values.storage()->is_resident()) {
    fail(
        "{}: the memory of this {} tensor has been released; a view of a sharded parameter lasts only while that is "
        "whole, so read it with Parallel::full_parameter",
        op, values.shape());
  }
  values.storage()->supply();
  return values;
}

Shape global_shape(const TensorImpl& impl) {
  const Shard* shard = shard_of(impl);
  return shard != nullptr ? shard->placement.global_shape : impl.value.shape();
}

}  // namespace tessera::detail
