#include "autograd/engine/saved.h"

#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera::detail {

std::shared_ptr<SavedSlot> save(const Array& value) {
  if (!value.defined()) return nullptr;
  auto slot = std::make_shared<SavedSlot>(SavedSlot{.value = value, .version = value.storage()->version()});
  if (SaveInterceptor* interceptor = context().save_interceptor) interceptor->on_save(slot);
  return slot;
}

Array unpack(const std::shared_ptr<SavedSlot>& slot, const std::function<std::string()>& user) {
  if (slot == nullptr) return {};
  if (const std::function<void()> refill = slot->refill) refill();  // A copy, as filling clears the slot's.
  const uint64_t version = slot->value.storage()->version();
  if (version != slot->version) {
    fail(
        "backward: {} needs a {} {} tensor that has been edited in place since (version {}, now {}); edit a clone(), "
        "or edit after backward",
        user(), slot->value.shape(), slot->value.dtype(), slot->version, version);
  }
  return slot->value;
}

void note_edit(const std::shared_ptr<TensorImpl>& edited) {
  SaveInterceptor* interceptor = context().save_interceptor;
  if (interceptor != nullptr && edited != nullptr) {
    interceptor->before_edit(edited->base != nullptr ? *edited->base : *edited);
  }
}

PhiloxKey draw_key(const std::function<PhiloxKey()>& fresh) {
  SaveInterceptor* interceptor = context().save_interceptor;
  return interceptor != nullptr ? interceptor->draw(fresh) : fresh();
}

}  // namespace tessera::detail
