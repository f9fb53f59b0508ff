#include "core/array/allocator.h"

#include <algorithm>
#include <map>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "tests/support/test.h"

namespace allocator_test {

using namespace tessera;
using namespace tessera::detail;

namespace {

constexpr int64_t kib = 1024;
constexpr int64_t mib = kib * kib;

/// Hands out adjacent addresses that are never touched, so that merging across segments would show.
class FakeDevice final : public MemorySource {
 public:
  explicit FakeDevice(int64_t capacity = 1024 * mib) : capacity_(capacity) {}

  void* allocate(int /*device*/, size_t bytes) override {
    if (held() + static_cast<int64_t>(bytes) > capacity_) return nullptr;
    auto* data = reinterpret_cast<std::byte*>(next_);
    next_ += bytes;
    segments_[data] = bytes;
    return data;
  }

  void free(int /*device*/, void* data) noexcept override {
    if (segments_.erase(static_cast<std::byte*>(data)) == 0) ++bad_frees;
  }

  void discard(int /*device*/, std::span<std::byte> unused) noexcept override { discarded.push_back(unused); }

  int64_t held() const {
    int64_t total = 0;
    for (const auto& segment : segments_) total += static_cast<int64_t>(segment.second);
    return total;
  }

  /// The start of the one segment that holds the whole range, or null.
  std::byte* segment_of(std::byte* data, size_t bytes) const {
    auto segment = segments_.upper_bound(data);
    if (segment == segments_.begin()) return nullptr;
    --segment;
    return data + bytes <= segment->first + segment->second ? segment->first : nullptr;
  }

  int bad_frees = 0;
  std::vector<std::span<std::byte>> discarded;

 private:
  int64_t capacity_;
  uintptr_t next_ = uintptr_t{1} << 40U;
  std::map<std::byte*, size_t> segments_;
};

struct Live {
  Block* block;
  size_t bytes;
};

bool overlaps_any(const std::map<std::byte*, Live>& live, std::byte* data, size_t bytes) {
  return std::any_of(live.begin(), live.end(), [&](const auto& other) {
    return data < other.first + other.second.bytes && other.first < data + bytes;
  });
}

int64_t rounded(size_t bytes) { return static_cast<int64_t>((bytes + 511) / 512 * 512); }

}  // namespace

TEST_CASE("allocator: random traffic never overlaps, crosses streams or miscounts") {
  std::mt19937 random(GENERATE(1U, 2U, 3U));
  FakeDevice device(120 * mib);
  Allocator allocator(device, Device::meta());
  char streams[2] = {};
  std::map<std::byte*, Live> live;
  std::map<std::byte*, void*> stream_of_segment;
  int64_t allocated = 0;
  int64_t peak = 0;
  int refusals = 0;

  for (int turn = 0; turn < 3000; ++turn) {
    if (random() % 100 == 0) {
      allocator.empty_cache();
      for (const std::span<std::byte> range : std::exchange(device.discarded, {})) {
        REQUIRE(device.segment_of(range.data(), range.size()) != nullptr);
        REQUIRE_FALSE(overlaps_any(live, range.data(), range.size()));
      }
    }
    if (!live.empty() && random() % 100 < 45) {
      const auto chosen = std::next(live.begin(), static_cast<int>(random() % live.size()));
      allocator.free(chosen->second.block);
      allocated -= rounded(chosen->second.bytes);
      live.erase(chosen);
    } else {
      const size_t bytes = 1 + random() % (size_t{16} << (random() % 22));
      void* stream = &streams[random() % 2];
      try {
        Block* block = allocator.allocate(bytes, stream);
        REQUIRE(reinterpret_cast<uintptr_t>(block->data) % 512 == 0);
        REQUIRE_FALSE(overlaps_any(live, block->data, bytes));
        std::byte* segment = device.segment_of(block->data, bytes);
        REQUIRE(segment != nullptr);
        REQUIRE(stream_of_segment.emplace(segment, stream).first->second == stream);
        live[block->data] = {block, bytes};
        allocated += rounded(bytes);
        peak = std::max(peak, allocated);
      } catch (const OutOfMemoryError&) {
        ++refusals;
      }
    }
    const MemoryStats stats = allocator.stats();
    REQUIRE(stats.allocated_bytes == allocated);
    REQUIRE(stats.peak_allocated_bytes == peak);
    REQUIRE(stats.reserved_bytes == device.held());
  }

  REQUIRE(refusals > 0);
  for (const auto& entry : live) allocator.free(entry.second.block);
  allocator.empty_cache();
  REQUIRE(device.held() == 0);
  REQUIRE(device.bad_frees == 0);
}

TEST_CASE("allocator: blocks split from a segment, and merge in any order") {
  FakeDevice device;
  Allocator allocator(device, Device::meta());
  std::vector<size_t> order{0, 1, 2, 3};
  do {
    std::vector<Block*> blocks(4);
    for (Block*& block : blocks) block = allocator.allocate(5 * mib, nullptr);
    std::byte* start = blocks[0]->data;
    REQUIRE(blocks[3]->data == start + 15 * mib);
    for (const size_t index : order) allocator.free(blocks[index]);
    Block* whole = allocator.allocate(20 * mib, nullptr);
    REQUIRE(whole->data == start);
    allocator.free(whole);
  } while (std::next_permutation(order.begin(), order.end()));
  REQUIRE(allocator.stats().device_allocations == 1);
}

TEST_CASE("allocator: a block is reused on its own stream only") {
  const size_t bytes = GENERATE(size_t{4}, size_t{30 * mib});
  const int first = GENERATE(0, 1);
  FakeDevice device;
  Allocator allocator(device, Device::meta());
  char streams[2] = {};
  const auto address_on = [&](int stream) {
    Block* block = allocator.allocate(bytes, &streams[stream]);
    const void* address = block->data;
    allocator.free(block);
    return address;
  };
  const void* address = address_on(first);
  REQUIRE(address_on(1 - first) != address);
  REQUIRE(address_on(first) == address);
}

TEST_CASE("allocator: a small block pins no large segment, and peaks can be reset") {
  FakeDevice device;
  Allocator allocator(device, Device::meta());
  allocator.free(allocator.allocate(30 * mib, nullptr));
  Block* scalar = allocator.allocate(4, nullptr);
  allocator.empty_cache();
  REQUIRE(device.held() == 2 * mib);
  REQUIRE(allocator.stats().peak_reserved_bytes == 32 * mib);
  allocator.reset_peaks();
  REQUIRE(allocator.stats().peak_reserved_bytes == 2 * mib);
  REQUIRE(allocator.stats().peak_allocated_bytes == 512);
  allocator.free(scalar);
}

TEST_CASE("allocator: a full device empties the cache, then refuses, then recovers") {
  FakeDevice device(40 * mib);
  {
    Allocator allocator(device, Device::meta());
    allocator.free(allocator.allocate(24 * mib, nullptr));
    Block* held = allocator.allocate(36 * mib, nullptr);
    // No room for a usual segment, but enough for the block alone.
    Block* squeezed = allocator.allocate(3 * mib, nullptr);
    REQUIRE_FALSE(allocator.has_room_for(8 * mib));
    REQUIRE_ERROR_AS(OutOfMemoryError, allocator.allocate(8 * mib, nullptr), "out of memory", "8.00 MiB", "39.00 MiB");
    allocator.free(held);
    allocator.free(allocator.allocate(8 * mib, nullptr));
    allocator.free(squeezed);
  }
  REQUIRE(device.held() == 0);
}

TEST_CASE("memory: a limit refuses an allocation and harms no tensor", "[device]") {
  const Device device = test::device();
  set_memory_limit(device, 8 * mib);
  const Array kept = full_array({mib}, 7, DType::i32, device);
  REQUIRE(memory_stats(device).allocated_bytes == 4 * mib);
  REQUIRE_ERROR_AS(OutOfMemoryError, Array::empty({2 * mib}, DType::f32, device), "limit of 8.00 MiB");
  int32_t last = 0;
  read_into(&last, DType::i32, kept.select(0, mib - 1));
  REQUIRE(last == 7);

  set_memory_limit(device, std::nullopt);
  REQUIRE(Array::empty({2 * mib}, DType::f32, device).defined());
  REQUIRE(memory_stats(device).peak_allocated_bytes == 12 * mib);
  reset_peak_memory_stats(device);
  empty_cache(device);
  REQUIRE(memory_stats(device).peak_allocated_bytes == 4 * mib);
  REQUIRE(memory_stats(device).reserved_bytes == 4 * mib);
  REQUIRE_ERROR(set_memory_limit(device, -1), "set_memory_limit", "-1");
}

TEST_CASE("storage: memory can be released and refilled under a view", "[device]") {
  const Device device = test::device();
  const Array whole = full_array({4, 256}, 1, DType::f32, device);
  const Array row = whole.select(0, 2);
  const uint64_t version = row.storage()->version();

  whole.storage()->release();
  REQUIRE(memory_stats(device).allocated_bytes == 0);
  REQUIRE_ERROR(clone(row), "released", "[256]");
  REQUIRE_ERROR(fill(row, 0), "released");

  whole.storage()->acquire();
  REQUIRE(row.storage()->version() == version);
  fill(whole, 5);
  REQUIRE(row.storage()->version() == version + 1);
  float value = 0;
  read_into(&value, DType::f32, row.select(0, 255));
  REQUIRE(value == 5);
}

}  // namespace allocator_test
