#include "distributed/pipeline/stage_buffers.h"

#include <utility>

#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// Differs after an edit in place and after an assignment.
using Revision = std::pair<std::shared_ptr<Storage>, uint64_t>;

Revision revision_of(const Tensor& buffer) {
  if (!buffer.defined()) return {};
  const std::shared_ptr<Storage>& storage = impl_of(buffer).value.storage();
  return {storage, storage->version()};
}

void place_if_assigned(Tensor& buffer, const Placement& placement) {
  if (!buffer.defined() || shard_of(impl_of(buffer)) != nullptr || buffer.shape() != placement.global_shape) return;
  // A new handle, since the assigned one may be in use elsewhere.
  const Array values = contiguous(array_of(buffer));
  buffer = wrap(values);
  leaf_state(impl_of(buffer)).shard =
      std::make_shared<Shard>(Shard{.placement = placement, .weight = reshape(values, {values.numel()})});
}

}  // namespace

StageBuffers::StageBuffers(const nn::ModuleBase& model, const LayoutMap& layouts, int stages) {
  if (stages == 1) return;
  for (const NamedSlot& found : slots_of(model)) {
    if (found.slot->role != ModuleState::Role::buffer) continue;
    const TensorImpl& impl = impl_of(found.slot->tensor);
    const bool is_tied = layout_of(layouts, found.slot->tensor).stages.size() > 1;
    if (const Shard* shard = shard_of(impl)) buffers_.push_back({found, shard->placement, is_tied});
  }
}

void StageBuffers::keep_during(const std::function<void()>& pass) const {
  std::vector<std::pair<const NamedSlot*, Revision>> shared;
  for (const Buffer& buffer : buffers_) {
    if (buffer.has_several_stages) shared.emplace_back(&buffer.found, revision_of(buffer.found.slot->tensor));
  }
  pass();
  for (const auto& [found, before] : shared) {
    if (revision_of(found->slot->tensor) == before) continue;
    fail(
        "pipeline: the buffer '{}' is used on several stages, and this one has changed its copy; give each use its own "
        "module, or choose `layers` so that one stage has them all",
        found->name);
  }
  for (const Buffer& buffer : buffers_) place_if_assigned(buffer.found.slot->tensor, buffer.placement);
}

}  // namespace tessera::detail
