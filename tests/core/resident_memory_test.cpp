// The CPU's cached memory goes back to the system, even where live tensors keep its segment.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "core/array/array_ops.h"
#include "core/graph/arena.h"
#include "core/memory.h"
#include "tests/support/test.h"

namespace tessera::test::resident_memory_test {
namespace {

using detail::Array;

constexpr int64_t mib = 1 << 20;

Array filled(int64_t bytes) { return detail::full_array({bytes}, 7, DType::u8, Device::cpu()); }

bool is_intact(const Array& array) {
  return std::count(array.data<uint8_t>(), array.data<uint8_t>() + array.numel(), 7) == array.numel();
}

/// The whole pages of an array, which may have been freed since.
class Pages {
 public:
  explicit Pages(const Array& array) {
    const int64_t skipped = (page_ - reinterpret_cast<intptr_t>(array.data<uint8_t>()) % page_) % page_;
    first_ = array.data<uint8_t>() + skipped;
    count_ = (array.numel() - skipped) / page_;
  }

  /// The system may gather the pages at the edges into huge ones again.
  bool are_mostly_resident() const {
    std::vector<unsigned char> states(count_);
    REQUIRE(mincore(first_, count_ * page_, states.data()) == 0);
    return std::ranges::count_if(states, [](unsigned char state) { return (state & 1U) != 0; }) > count_ / 2;
  }

 private:
  int64_t page_ = sysconf(_SC_PAGESIZE);
  uint8_t* first_;
  int64_t count_;
};

}  // namespace

TEST_CASE("memory: empty_cache gives up the pages between live tensors, and keeps their values") {
  const Array before = filled(2 * mib + 512);
  Array between = filled(9 * mib + 512);
  const Array after = filled(2 * mib);
  const Pages pages(between);
  between = {};
  REQUIRE(pages.are_mostly_resident());
  empty_cache(Device::cpu());
  CHECK_FALSE(pages.are_mostly_resident());
  CHECK(is_intact(before));
  CHECK(is_intact(after));
  CHECK(is_intact(filled(9 * mib)));
}

TEST_CASE(
    "memory: a graph's arena and the tensors of a recorded call are resident together only if they alternate often") {
  const bool alternate_often = GENERATE(false, true);
  CAPTURE(alternate_often);
  detail::graphs::Arenas arenas;
  for (int replay = 1; replay < (alternate_often ? 2 : 8); ++replay)
    detail::fill(arenas.reserve(Device::cpu(), 16 * mib), 1);
  const Pages of_arena(arenas.reserve(Device::cpu(), 16 * mib));
  REQUIRE(of_arena.are_mostly_resident());
  arenas.release();
  CHECK(of_arena.are_mostly_resident() == alternate_often);

  // A small tensor cannot take the arena's place.
  const Pages of_recorded_call(filled(mib));
  REQUIRE(of_recorded_call.are_mostly_resident());
  arenas.reserve(Device::cpu(), 16 * mib);
  CHECK(of_recorded_call.are_mostly_resident() == alternate_often);
}

}  // namespace tessera::test::resident_memory_test
