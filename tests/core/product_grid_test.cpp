#include "core/cpu/baseline/product_grid.h"

#include <random>

#include "core/graph/fusions/matmul_update.h"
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

TEST_CASE("Threads keep equal patches when a tile more would make one late") {
  std::vector<double> speeds(16, 0.9);
  std::fill_n(speeds.begin(), 8, 1.1);
  REQUIRE_FALSE(Grid{4, 512, 4, 32}.divided(16).gains_from(speeds));
  REQUIRE(Grid{4, 51'200, 4, 32}.divided(16).gains_from(speeds));
}

TEST_CASE_METHOD(KernelTest, "A product and its epilogues give the same bits whatever the threads' speeds") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  // The patches lie side by side, and one above the other.
  const auto [m, k, n] = GENERATE(table<int64_t, int64_t, int64_t>({{50, 1001, 701}, {701, 900, 71}}));
  const bool is_adam = GENERATE(false, true);
  CAPTURE(dtype, m, is_adam);
  const auto on_cpu = [&](const Shape& shape, DType type) {
    return to_device(random(shape, type, 0.1, 1), Device::cpu());
  };
  const auto scalar = [](double value, DType type) { return full_array({}, value, type, Device::cpu()); };
  const Array a = is_adam ? on_cpu({1, m, k}, dtype) : on_cpu({1, k, m}, dtype).transpose(1, 2);
  const Array b = on_cpu({1, k, n}, dtype);
  const Array bias = on_cpu({n}, dtype);
  const Array start = on_cpu({m, n}, DType::f32);
  const auto results_at = [&](const std::array<double, 3>& rates) {
    ThreadSpeeds& team = ThreadSpeeds::of_team();
    for (int product = 0; product < 40; ++product) team.record(rates);
    const double speed = team.first(1)[0];
    const Array out = full_array({1, a.size(1), b.size(2)}, nan, dtype, Device::cpu());
    matmul_into(out, a, b, bias);
    const op::ParameterUpdate parameter{.weight = clone(start),
                                        .first_moment = clone(start),
                                        .second_moment = is_adam ? clone(start) : Array(),
                                        .step = is_adam ? scalar(3, DType::i64) : Array()};
    launch(op::MatmulUpdate{.product = {.a = a, .b = b},
                            .is_adam = is_adam,
                            .sgd = {.momentum = 0.9, .weight_decay = 0.01, .nesterov = true},
                            .adam = {.weight_decay = 0.01},
                            .update = {.lr = scalar(0.1, DType::f64), .parameters = {parameter}}});
    // The products were large enough to be timed. On AMX, oneDNN runs those in bf16.
    if (dtype == DType::f32) REQUIRE(team.first(1)[0] != speed);
    return std::array<Array, 3>{out, parameter.weight, parameter.first_moment};
  };
  const auto even = results_at({1, 1, 1});
  const auto uneven = results_at({5, 1, 3});
  for (size_t i = 0; i < even.size(); ++i) REQUIRE_NEAR(uneven[i], doubles_of(even[i]), 0);
}

}  // namespace
}  // namespace tessera::test::product_grid_test
