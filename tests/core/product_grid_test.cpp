#include "core/cpu/baseline/product_grid.h"

#include <random>

#include "tests/core/kernels_support.h"

namespace tessera::test::product_grid_test {
namespace {

using namespace detail;
using cpu::Grid;
using cpu::Patch;
using cpu::ThreadSpeeds;

TEST_CASE("A product's patches cover its output once, at any speeds") {
  std::mt19937 engine(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(engine() % most); };
  for (int round = 0; round < 300; ++round) {
    const int64_t threads = up_to(12);
    const Grid grid = Grid{up_to(70), up_to(200), 4, 32}.divided(threads);
    CAPTURE(round, grid.m, grid.n, threads);
    REQUIRE(grid.size() <= threads);
    std::vector<double> speeds(round % 3 == 0 ? 0 : grid.size());
    for (double& speed : speeds) speed = 0.5 + static_cast<double>(up_to(100)) / 100;
    std::vector<int> covered(grid.m * grid.n);
    for (int64_t index = 0; index < grid.size(); ++index) {
      const Patch patch = grid.patch(index, speeds);
      if (speeds.empty()) REQUIRE(patch.rows * patch.columns > 0);
      for (int64_t i = 0; i < patch.rows * patch.columns; ++i)
        ++covered.at((patch.top + i / patch.columns) * grid.n + patch.left + i % patch.columns);
    }
    REQUIRE(std::ranges::count(covered, 1) == std::ssize(covered));
  }
}

TEST_CASE("A thread that is twice as fast comes to take twice the rows") {
  ThreadSpeeds team;
  const Grid grid = Grid{1200, 32, 4, 32}.divided(2);
  REQUIRE(grid.patch(0, team.first(2)).rows == 600);
  team.record(std::array{1.0, 1e-9});
  REQUIRE(grid.patch(0, team.first(2)).rows == 636);  // An interruption moves the cut by 1/32 of the rows.
  for (int product = 0; product < 60; ++product) team.record(std::array{6.0, 3.0});
  REQUIRE(grid.patch(0, team.first(2)).rows == 800);
}

TEST_CASE_METHOD(KernelTest, "Matmul gives the same bits whatever the threads' speeds") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  // The patches lie side by side, and one above the other.
  const auto [m, k, n] = GENERATE(table<int64_t, int64_t, int64_t>({{50, 1001, 700}, {701, 600, 70}}));
  CAPTURE(dtype, m);
  const Array a = to_device(random({1, m, k}, dtype), Device::cpu());
  const Array b = to_device(random({1, k, n}, dtype), Device::cpu());
  const auto multiply = [&](const std::array<double, 3>& rates) {
    for (int product = 0; product < 40; ++product) ThreadSpeeds::of_team().record(rates);
    const Array out = full_array({1, a.size(1), b.size(2)}, nan, DType::f32, Device::cpu());
    matmul_into(out, a, b);
    return doubles_of(out);
  };
  const bool is_same = multiply({1, 1, 1}) == multiply({5, 1, 3});
  REQUIRE(is_same);
}

}  // namespace
}  // namespace tessera::test::product_grid_test
