// The parts of the CUDA backend that need no GPU.

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <thread>
#include <vector>

#include "core/cuda/cublas/gemm_layout.h"
#include "core/cuda/cudnn/flash_layout.h"
#include "core/cuda/runtime/per_thread.h"
#include "core/cuda/runtime/plan_cache.h"
#include "core/cuda/runtime/staging_pool.h"
#include "core/dispatch/backend.h"
#include "core/dispatch/host_backend.h"
#include "core/dispatch/shared_library.h"
#include "tests/support/test.h"

namespace tessera::detail::cuda::cuda_host_test {
namespace {

Array view(const Shape& shape, const Shape& strides, int64_t offset = 0, DType dtype = DType::bf16) {
  return Array::unallocated({1 << 20}, dtype, Device::cpu()).as_strided(shape, strides, offset);
}

/// A device whose streams do nothing until they are drained.
class LateDevice : public HostBackend {
 public:
  void queue(void* stream, std::function<void()> work) { queues_[stream].push_back(std::move(work)); }

  void drain(void* stream) {
    for (const auto& work : std::exchange(queues_[stream], {})) work();
  }

  void* allocate_pinned(int /*device*/, size_t bytes) override { return buffers.emplace_back(bytes).data(); }
  void* record_event(int /*device*/, void* stream, bool /*is_timed*/) override {
    bool* done = &events_.emplace_back(false);
    queue(stream, [done] { *done = true; });
    ++live_events;
    return done;
  }
  bool is_event_done(int /*device*/, void* event) override { return *static_cast<bool*>(event); }
  void destroy_event(int /*device*/, void* /*event*/) noexcept override { --live_events; }

  std::vector<std::pair<std::string, std::string>> describe() override { return {}; }
  void* allocate(int /*device*/, size_t /*bytes*/) override { return nullptr; }
  void free(int /*device*/, void* /*data*/) noexcept override {}
  bool supports(const Launch& /*work*/) override { return false; }
  void run(const Launch& /*work*/) override {}

  std::deque<std::vector<std::byte>> buffers;
  int live_events = 0;

 private:
  std::map<void*, std::vector<std::function<void()>>> queues_;
  std::deque<bool> events_;
};

TEST_CASE("the staging pool reuses a buffer only after its copy") {
  LateDevice device;
  StagingPool pool(device);
  const auto send = [&](void* stream, const std::vector<int>& source, std::vector<int>& target) {
    target.assign(source.size(), -1);
    auto* start = reinterpret_cast<std::byte*>(target.data());
    pool.send(0, stream, source.data(), source.size() * sizeof(int),
              [&](size_t offset, const void* from, size_t bytes) {
                device.queue(stream, [=] { std::memcpy(start + offset, from, bytes); });
              });
  };
  std::vector<int> first;
  std::vector<int> second;

  SECTION("copies in flight keep their data") {
    send(nullptr, {1, 2, 3}, first);
    send(nullptr, {4, 5}, second);
    device.drain(nullptr);
    REQUIRE(first == std::vector{1, 2, 3});
    REQUIRE(second == std::vector{4, 5});
  }
  SECTION("a stalled stream does not make the pool grow for the others") {
    void* stalled = &device;
    send(stalled, {7}, first);
    for (int step = 0; step < 20; ++step) {
      send(nullptr, {step}, second);
      device.drain(nullptr);
    }
    REQUIRE(device.buffers.size() == 2);
    REQUIRE(device.live_events == 2);
    device.drain(stalled);
    REQUIRE(first == std::vector{7});
  }
  SECTION("a large copy goes in pieces") {
    std::vector<int> source((2 * StagingPool::largest_buffer / sizeof(int)) + 3);
    std::iota(source.begin(), source.end(), 0);
    send(nullptr, source, first);
    device.drain(nullptr);
    REQUIRE(std::ranges::equal(first, source));
    REQUIRE(device.buffers.size() == 3);
    REQUIRE(device.buffers.back().size() == StagingPool::smallest_buffer);
  }
}

TEST_CASE("BLAS reads every legal layout as the array's transpose") {
  for (const int64_t rows : {1, 2, 5}) {
    for (const int64_t columns : {1, 3}) {
      for (const Shape& strides :
           {Shape{40, columns, 1}, Shape{0, columns + 2, 1}, Shape{40, 1, rows}, Shape{0, 1, rows + 2}}) {
        CAPTURE(rows, columns, strides);
        const BlasMatrix matrix = as_blas_matrix(view({2, rows, columns}, strides));
        REQUIRE(matrix.leading >= matrix.rows);
        REQUIRE(matrix.batch_stride == strides[0]);
        REQUIRE((matrix.transpose ? matrix.columns : matrix.rows) == columns);
        REQUIRE((matrix.transpose ? matrix.rows : matrix.columns) == rows);
        // The transpose has the array's last element at (columns - 1, rows - 1).
        const int64_t i = rows - 1;
        const int64_t j = columns - 1;
        const int64_t address = matrix.transpose ? i + (j * matrix.leading) : j + (i * matrix.leading);
        REQUIRE(address == (i * strides[1]) + (j * strides[2]));
      }
    }
  }
}

TEST_CASE("a matrix's alignment holds for its whole batch") {
  REQUIRE(as_blas_matrix(view({1, 3, 3}, {9, 3, 1})).alignment == 256);
  REQUIRE(as_blas_matrix(view({2, 3, 3}, {9, 3, 1})).alignment == 2);
  REQUIRE(as_blas_matrix(view({2, 3, 3}, {0, 3, 1}, 12)).alignment == 8);
  REQUIRE(as_blas_matrix(view({2, 4, 4}, {16, 4, 1}, 64, DType::f32)).alignment == 64);
}

TEST_CASE("plans are built once for each problem, and so are refusals") {
  PlanCache<int> cache;
  int builds = 0;
  const auto find = [&](const Array& array) {
    return cache.find_or_build(PlanKey().add(array), [&] { return ++builds == 1 ? nullptr : std::make_unique<int>(); });
  };
  const std::vector<Array> problems = {view({2, 8}, {8, 1}),
                                       view({8, 2}, {8, 1}),
                                       view({2, 8}, {16, 1}),
                                       view({2, 8}, {8, 1}, 1),
                                       view({2, 8, 8}, {1, 2, 16}),
                                       view({2, 8}, {8, 1}, 0, DType::f16),
                                       Array()};
  for (int round = 0; round < 2; ++round) {
    for (const Array& problem : problems) find(problem);
  }
  REQUIRE(find(view({2, 8}, {8, 1}, 8)) == nullptr);  // As well aligned as the first.
  REQUIRE(builds == 7);
}

TEST_CASE("flash attention takes packed QKV in place, and no rows that it cannot load") {
  const Shape shape{2, 4, 65, 64};
  const Shape packed{49920, 64, 768, 1};
  for (const int64_t offset : {0, 256, 512}) REQUIRE(fits_flash(view(shape, packed, offset)));
  REQUIRE_FALSE(fits_flash(view(shape, packed, 4)));
  REQUIRE_FALSE(fits_flash(view(shape, packed, 0, DType::f32)));
  REQUIRE_FALSE(fits_flash(view(shape, {0, 64, 768, 1})));
  REQUIRE_FALSE(fits_flash(view(shape, {49920, 68, 768, 1})));
  REQUIRE_FALSE(fits_flash(view({2, 4, 65, 60}, packed)));

  const Array single = view({1, 1, 5, 8}, {3, 0, 24, 1});
  REQUIRE(fits_flash(single));
  REQUIRE(with_plain_strides(single).strides() == Shape{120, 8, 24, 1});
}

TEST_CASE("library handles belong to one thread and device, and outlive the thread") {
  struct Handle {};
  const Handle* mine = &per_thread<Handle>(0);
  REQUIRE(&per_thread<Handle>(0) == mine);
  REQUIRE(&per_thread<Handle>(1) != mine);

  const auto in_new_thread = [] {
    const Handle* handle = nullptr;
    std::thread([&] { handle = &per_thread<Handle>(0); }).join();
    return handle;
  };
  const Handle* first = in_new_thread();
  REQUIRE(first != mine);
  REQUIRE(in_new_thread() == first);
}

TEST_CASE("the CUDA backend loads with every symbol resolved, and says why there is no GPU") {
  std::string why_not;
  void* open = load_symbol("libtessera_cuda.so", open_backend_symbol, why_not);
  if (why_not.starts_with("this build has no")) SKIP("built without CUDA");
  INFO(why_not);
  REQUIRE(open != nullptr);

  Backend* backend = reinterpret_cast<OpenBackend>(open)(&why_not);
  INFO(why_not);
  if (backend != nullptr) {
    REQUIRE(backend->device_count() > 0);
  } else {
    REQUIRE((why_not.find("driver") != std::string::npos || why_not.find("GPU") != std::string::npos));
  }
}

}  // namespace
}  // namespace tessera::detail::cuda::cuda_host_test
