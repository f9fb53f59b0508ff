#include "core/array/host_transfers.h"

#include <array>
#include <map>
#include <mutex>

#include "core/array/allocator.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/array/storage.h"
#include "core/ops/ops.h"

namespace tessera::detail {
namespace {

/// What the process keeps for each GPU. It is never destroyed: freeing pinned memory or a stream waits for the device,
/// which after another rank's failure may never finish.
class Resources final : private MemorySource {
 public:
  static Resources& of(Device gpu) {
    static auto& mutex = *new std::mutex;
    static auto& by_index = *new std::map<int, Resources>;
    const std::lock_guard lock(mutex);
    return by_index.try_emplace(gpu.index(), gpu).first->second;
  }

  explicit Resources(Device gpu) : pinned(*this, Device::cpu()), uploading{Stream(gpu), Stream(gpu)}, gpu_(gpu) {}

  Allocator pinned;
  /// Freeing an uploaded array makes its stream wait for the step that used it, so the next upload takes the other.
  std::array<Stream, 2> uploading;

 private:
  void* allocate(int /*device*/, size_t bytes) override {
    return backend_for(gpu_).allocate_pinned(gpu_.index(), bytes);
  }
  void free(int /*device*/, void* data) noexcept override { backend_for(gpu_).free_pinned(gpu_.index(), data); }

  Device gpu_;
};

}  // namespace

Array pinned_array(const Shape& shape, DType dtype, Device gpu) {
  const size_t bytes = static_cast<size_t>(shape.numel()) * element_size(dtype);
  if (bytes == 0) return Array::empty(shape, dtype, Device::cpu());
  Allocator& allocator = Resources::of(gpu).pinned;
  const std::shared_ptr<Block> block(allocator.allocate(bytes, nullptr), [&](Block* used) { allocator.free(used); });
  return {std::make_shared<Storage>(block->data, bytes, Device::cpu(), block), dtype, shape, contiguous_strides(shape)};
}

void download_all(std::span<const std::pair<Array, Array>> copies) {
  if (copies.empty()) return;
  for (const auto& [target, source] : copies) {
    if (source.numel() > 0) launch(op::Transfer{.is_pinned = true, .source = source, .target = target});
  }
  Stream::current(copies.front().second.device()).synchronize();
}

Array upload_beside(const Array& source, Device gpu, int64_t turn) {
  const Stream& side = Resources::of(gpu).uploading.at(turn % 2);
  const Stream user = Stream::current(gpu);
  // Memory for the user's stream might still be in use by its queued work, so this comes from the other's.
  const StreamGuard guard(side);
  Array copy = to_device(source, gpu);
  user.wait(side);
  copy.storage()->used_on(user);
  return copy;
}

}  // namespace tessera::detail
