#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/array/array.h"
#include "core/portable/philox.h"

namespace tessera::detail {

struct TensorImpl;

/// An array that backward will need. It is empty while `refill` is set, and calling that fills it.
struct SavedSlot {
  Array value;
  uint64_t version = 0;
  std::function<void()> refill;
};

/// Puts some state back as it once was, until the guard that it returns is destroyed.
using Rewind = std::function<std::shared_ptr<void>()>;

/// Follows a part of the forward pass so that it can be repeated exactly.
class SaveInterceptor {
 public:
  virtual ~SaveInterceptor() = default;

  virtual void on_save(const std::shared_ptr<SavedSlot>& slot) = 0;
  virtual void on_parameter_read(const std::shared_ptr<TensorImpl>& parameter) = 0;
  virtual void before_edit(const TensorImpl& edited) = 0;
  /// For state outside tensors, such as a module's mode. `capture` is called the first time that `owner` is seen.
  virtual void on_state_use(const std::shared_ptr<void>& owner, const std::function<Rewind()>& capture) = 0;
  virtual PhiloxKey draw(const std::function<PhiloxKey()>& fresh) = 0;
};

/// Null for an undefined array.
std::shared_ptr<SavedSlot> save(const Array& value);
/// Throws if the array has been edited. `user` names who needs it, and is called only then.
Array unpack(const std::shared_ptr<SavedSlot>& slot, const std::function<std::string()>& user);

/// Call before editing a tensor in place, in case a recomputation must see it as it was.
void note_edit(const std::shared_ptr<TensorImpl>& edited);
/// Takes a key from `fresh`, or during a recomputation the key that this draw had the first time.
PhiloxKey draw_key(const std::function<PhiloxKey()>& fresh);

}  // namespace tessera::detail
