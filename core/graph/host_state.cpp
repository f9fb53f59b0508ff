#include "core/graph/host_state.h"

#include <algorithm>

#include "core/array/storage.h"

namespace tessera::detail::graphs {
namespace {

uint64_t generation_of(const Array* array) {
  return array != nullptr && array->defined() ? array->storage()->generation() : 0;
}

/// An Array that does not own its storage. Owners reuse memory that they alone hold, which a recording must not hinder.
class WeakArray {
 public:
  explicit WeakArray(const Array& array)
      : storage_(array.storage()),
        dtype_(array.dtype()),
        shape_(array.shape()),
        strides_(array.strides()),
        offset_(array.offset()) {}

  bool is(const Array& array) const {
    return !storage_.owner_before(array.storage()) && !array.storage().owner_before(storage_) &&
           offset_ == array.offset();
  }

  Array lock() const {
    std::shared_ptr<Storage> storage = storage_.lock();
    return storage == nullptr ? Array() : Array(std::move(storage), dtype_, shape_, strides_, offset_);
  }

 private:
  std::weak_ptr<Storage> storage_;
  DType dtype_;
  Shape shape_;
  Shape strides_;
  int64_t offset_;
};

}  // namespace

void HostState::settles(std::function<void()> finish) {
  finish_ = std::move(finish);
  settle();
}

void HostState::updates(Array& handle) {
  reads([&handle] { return handle.defined(); });
  uses(handle);
  at_end([this, &handle, before = WeakArray(handle)] {
    if (!before.is(handle)) assignments_.emplace_back([&handle, after = WeakArray(handle)] { handle = after.lock(); });
  });
}

void HostState::uses(std::function<const Array*()> find) {
  const uint64_t generation = generation_of(find());
  memory_.push_back({std::move(find), generation});
}

void HostState::uses(const Array& handle) {
  uses([&handle] { return &handle; });
}

void HostState::settle() const {
  if (finish_) finish_();
}

std::vector<uint64_t> HostState::close(const std::function<bool(uint64_t)>& is_used) {
  std::vector<uint64_t> held;
  held.reserve(memory_.size());
  for (const Memory& memory : memory_) held.push_back(generation_of(memory.find()));
  std::erase_if(memory_, [&](const Memory& memory) { return !is_used(memory.generation); });
  for (const auto& action : end_actions_) action();
  return held;
}

bool HostState::has_same_values() const {
  return std::ranges::all_of(guards_, [](const auto& holds) { return holds(); });
}

bool HostState::has_same_memory() const {
  return std::ranges::all_of(memory_,
                             [](const Memory& memory) { return generation_of(memory.find()) == memory.generation; });
}

void HostState::assign() const {
  for (const auto& assignment : assignments_) assignment();
}

}  // namespace tessera::detail::graphs
