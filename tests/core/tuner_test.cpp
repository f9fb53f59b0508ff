#include "core/dispatch/tuner.h"

#include <chrono>
#include <thread>

#include "core/cuda/runtime/tuning.h"
#include "core/graph/scratch_pool.h"
#include "core/settings.h"
#include "tests/support/test.h"

namespace tuner_test {

using namespace tessera;
using namespace tessera::detail;
namespace fs = std::filesystem;

TEST_CASE("The kernel cache returns what it was given, and treats any damage as a miss") {
  const test::TempDir folder;
  const KernelCache cache(folder.path() / "new" / "kernels");
  const std::string value("co\0de\n", 6);
  CHECK_FALSE(cache.find("key"));
  cache.keep("key", value);
  CHECK(cache.find("key") == value);
  CHECK_FALSE(cache.find("kez"));

  const fs::path file = fs::directory_iterator(folder.path() / "new" / "kernels")->path();
  const std::string whole = test::read_file(file);
  for (size_t place = 0; place < whole.size(); ++place) {
    std::string flipped = whole;
    flipped[place] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, place)}) {
      test::write_file(file, damaged);
      CHECK_FALSE(cache.find("key"));
    }
  }
  cache.keep("key", "again");
  CHECK(cache.find("key") == "again");

  for (const KernelCache& unusable : {KernelCache(file), KernelCache("")}) {
    unusable.keep("key", value);
    CHECK_FALSE(unusable.find("key"));
  }
}

TEST_CASE("Tuning picks the clearly fastest candidate, once for each problem") {
  const test::TempDir folder;
  const KernelCache cache(folder.path());
  int timings = 0;
  const auto choose = [&](const std::string& problem, const std::vector<std::optional<double>>& seconds) {
    const auto time = [&](size_t candidate) {
      ++timings;
      return seconds[candidate];
    };
    return fastest_of(seconds.size(), problem, time, cache);
  };
  CHECK(choose("a", {3, std::nullopt, 2, 1.99}) == 2);
  CHECK(choose("a", {1, 2, 3, 4}) == 2);
  CHECK(choose("one", {1}) == 0);
  CHECK(timings == 4);
  CHECK(choose("a", {2, 1}) == 1);
  CHECK(choose("b", {std::nullopt, std::nullopt}) == 0);
  CHECK(choose("b", {std::nullopt, 1}) == 1);

  const auto no_delay = [](double /*seconds*/) {};
  CHECK_FALSE(time_on(Stream(), no_delay, [] { return false; }));
  CHECK(time_on(Stream(), no_delay, [] { return true; }) >= 0);
}

TEST_CASE("Timed runs are queued behind a delay that outlasts the host's work on them") {
  std::string order;
  double last_delay = 0;
  const auto delay = [&](double seconds) {
    order += 'd';
    last_delay = seconds;
  };
  const auto slow_host = [&] {
    order += 'r';
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return true;
  };
  REQUIRE(time_on(Stream(), delay, slow_host));
  CHECK(order == "rdrrrdrrrdrrr");
  CHECK(last_delay > 3e-3);
}

TEST_CASE("A tuning verdict is keyed on the operation's attributes") {
  const auto differ = [](const auto& a, const auto& b) {
    return cuda::settings_of(a).bytes() != cuda::settings_of(b).bytes();
  };
  CHECK(differ(op::MatmulActivation{Fn::relu}, op::MatmulActivation{Fn::gelu_tanh}));
  CHECK(differ(op::MatmulAndSums{.product = {.accumulate = true}}, op::MatmulAndSums{}));
  CHECK(differ(op::Pool2d{{.kind = op::PoolGeometry::Kind::average}}, op::Pool2d{}));
  CHECK(differ(op::Conv2d{{.dilation = 2}}, op::Conv2d{}));
  CHECK_FALSE(differ(op::BatchNorm{.momentum = 0.4}, op::BatchNorm{}));
}

TEST_CASE("Tuning is off until it is asked for, and whenever results must repeat") {
  CHECK_FALSE(should_tune());
  set_autotune(true);
  CHECK(should_tune());
  set_deterministic(true);
  CHECK_FALSE(should_tune());
}

TEST_CASE("A capture's scratch memory is counted, and goes to no one else until the capture ends") {
  const int64_t before = memory_stats(Device::cpu()).allocated_bytes;
  {
    const graphs::ScratchPool pool{Stream()};
    Block* block = pool.allocator()->allocate(1000, nullptr);
    const std::byte* address = block->data;
    pool.allocator()->free(block);
    empty_cache(Device::cpu());
    CHECK(Array::empty({1000}, DType::u8, Device::cpu()).data<std::byte>() != address);
    CHECK(memory_stats(Device::cpu()).allocated_bytes > before);
  }
  CHECK(memory_stats(Device::cpu()).allocated_bytes == before);
}

}  // namespace tuner_test
