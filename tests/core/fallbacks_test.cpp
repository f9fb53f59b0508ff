#include "core/dispatch/fallbacks.h"

#include <thread>

#include "core/cuda/runtime/algorithms.h"
#include "core/dispatch/launch.h"
#include "core/ops/ops.h"
#include "tests/support/test.h"

namespace tessera::detail::fallbacks_test {
namespace {

/// The record belongs to the process, so each case looks for a reason of its own.
std::vector<Fallback> fallbacks_because(std::string_view reason) {
  std::vector<Fallback> found = fallbacks();
  std::erase_if(found, [&](const Fallback& entry) { return entry.reason.find(reason) == std::string::npos; });
  return found;
}

Launch product_of(int64_t rows) {
  const auto matrix = [](const Shape& shape) { return Array::unallocated(shape, DType::bf16, Device::cpu()); };
  return {op::Matmul{.a = matrix({1, rows, 3}), .b = matrix({1, 3, 4})}};
}

TEST_CASE("Each fallback is recorded once, whichever threads meet it") {
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([] {
        for (int64_t repeat = 0; repeat < 100; ++repeat) note_fallback(product_of(2 + (repeat % 2)), "a shared reason");
      });
    }
  }
  const std::vector<Fallback> found = fallbacks_because("a shared reason");
  REQUIRE(found.size() == 2);
  CHECK(std::ranges::count(found, Fallback{"Matmul", "bf16 [1, 2, 3], bf16 [1, 3, 4]", "a shared reason"}) == 1);
}

TEST_CASE("Ever-changing shapes neither grow the record of fallbacks nor hide another reason") {
  for (int64_t rows = 1; rows <= 2 * static_cast<int64_t>(fallback_limit); ++rows) {
    note_fallback(product_of(rows), "a common reason");
  }
  note_fallback(product_of(1), "a rare reason");
  const std::vector<Fallback> found = fallbacks_because("a common reason");
  REQUIRE(found.size() == problems_per_fallback + 1);
  CHECK(found.back().problem == "further shapes");
  CHECK(fallbacks_because("a rare reason").size() == 1);
}

/// Logs preparations as capital letters and runs as small ones, from A for algorithm 0.
struct Library {
  std::string refuses;
  std::string log{};
  cuda::Algorithms algorithms{"the library", 4, [this](size_t algorithm) { return attempt('A', algorithm); }};

  cuda::Refusal attempt(char first, size_t algorithm) {
    log += static_cast<char>(first + algorithm);
    if (refuses.find(log.back()) == std::string::npos) return {};
    return text("status {}", log.back());
  }

  bool run() {
    return algorithms.run(product_of(5), [this](size_t algorithm) { return attempt('a', algorithm); });
  }
};

TEST_CASE("An algorithm that a library refuses gives way to the next, for good") {
  Library library{.refuses = "Ab"};
  CHECK(library.run());
  CHECK(library.run());
  CHECK(library.log == "ABbCcc");
  const std::vector<Fallback> found = fallbacks_because("status b");
  REQUIRE(found.size() == 1);
  CHECK(found[0].reason.starts_with("the library refused"));

  library.refuses = "cd";
  library.log.clear();
  CHECK_FALSE(library.run());
  CHECK_FALSE(library.run());
  CHECK(library.log == "cDd");
  CHECK(library.algorithms.last_refusal() == "status d");
}

TEST_CASE("A tuned algorithm runs first, and the others keep their order behind it") {
  Library library{.refuses = "Bc"};
  CHECK(library.algorithms.first(2) == std::vector<size_t>{0, 2});
  library.algorithms.prefer(2);
  CHECK(library.run());
  CHECK(library.log == "ABCca");
}

TEST_CASE("Running out of memory does not count against an algorithm") {
  Library library;
  const auto out_of_memory = [](size_t /*algorithm*/) -> cuda::Refusal { fail<OutOfMemoryError>("no workspace"); };
  CHECK_THROWS_AS(library.algorithms.run(product_of(5), out_of_memory), OutOfMemoryError);
  CHECK(library.run());
  CHECK(library.log == "Aa");
}

}  // namespace
}  // namespace tessera::detail::fallbacks_test
