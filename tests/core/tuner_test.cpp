#include "core/tuner.h"

#include "core/graph/scratch_pool.h"
#include "core/settings.h"
#include "tests/support/test.h"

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

  CHECK_FALSE(time_on(Stream(), [] { return false; }));
  CHECK(time_on(Stream(), [] { return true; }) >= 0);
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
