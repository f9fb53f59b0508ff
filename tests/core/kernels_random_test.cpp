#include <algorithm>
#include <array>
#include <numbers>
#include <numeric>

#include "core/portable/normal_quantile.h"
#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_random_test {
namespace {

using namespace detail;
using Distribution = op::Random::Distribution;

Array sampled(op::Random how, const Shape& shape, DType dtype) {
  Array out = blank(shape, dtype);
  fill_random(out, how);
  return out;
}

TEST_CASE("Philox gives the known answers of Random123") {
  using Words = std::array<uint32_t, 4>;
  const auto words = [](PhiloxKey key, uint64_t position) { return std::to_array(philox(key, position).word); };
  constexpr uint64_t ones = ~uint64_t{0};
  REQUIRE(words({0, 0}, 0) == Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  REQUIRE(words({ones, ones}, ones) == Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  REQUIRE(words({0x299f31d0a4093822, 0x0370734413198a2e}, 0x85a308d3243f6a88) ==
          Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("Four adjacent elements are the four words of a Philox block", "[device]") {
  const op::Random words{.distribution = Distribution::integers, .low = 0, .high = int64_t{1} << 32};
  REQUIRE(doubles_of(sampled(words, {4}, DType::i64)) == Doubles{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
}

TEST_CASE("The normal quantile equals torch.special.ndtri") {
  const auto [p, expected] = GENERATE(table<double, double>({{1e-300, -37.0470962993612},
                                                             {1e-12, -7.034483825301131},
                                                             {1e-5, -4.264890793922825},
                                                             {0.07, -1.47579102817917},
                                                             {0.08, -1.405071560309633},
                                                             {0.6, 0.2533471031357997},
                                                             {0.975, 1.959963984540054},
                                                             {1 - 0x1p-33, 6.33795775455379}}));
  REQUIRE(std::abs(normal_quantile(p) / expected - 1) < 1e-14);
}

TEST_CASE_METHOD(KernelTest, "Distributions have their moments and bounds", "[device]") {
  struct Case {
    op::Random how;
    double mean, stddev, lowest, highest;
  };
  constexpr auto truncated = Distribution::truncated_normal;
  const std::vector<Case> cases{
      {{.low = -1, .high = 5}, 2, std::numbers::sqrt3, -1, 5},
      {{.distribution = Distribution::normal, .mean = 3, .stddev = 2}, 3, 2, -10, 16},
      {{.distribution = truncated, .low = -3, .high = 5, .mean = 1, .stddev = 2}, 1, 2 * 0.879626, -3, 5},
      {{.distribution = truncated, .low = 0.5, .high = 1}, 0.734540, 0.143241, 0.5, 1},
      {{.distribution = truncated, .low = 9, .high = 20}, 9.108523, 0.107307, 9, 20},
      {{.distribution = truncated, .low = -20, .high = -9}, -9.108523, 0.107307, -20, -9},
      {{.distribution = Distribution::integers, .low = -3, .high = 4}, 0, 2, -3, 3},
      {{.distribution = Distribution::integers, .low = -(int64_t{3} << 61), .high = int64_t{3} << 61},
       0,
       std::numbers::sqrt3 * 0x1p61,
       -0x3p61,
       0x3p61},
      {{.distribution = Distribution::bernoulli, .high = 5, .probability = 0.2}, 1, 2, 0, 5},
      {{.distribution = Distribution::bernoulli, .probability = 1}, 1, 0, 1, 1},
      {{.distribution = Distribution::bernoulli, .probability = 0}, 0, 0, 0, 0},
  };
  constexpr int64_t count = 100'003;
  for (const Case& expected : cases) {
    CAPTURE(&expected - cases.data());
    const Doubles values = doubles_of(sampled(expected.how, {count}, DType::f64));
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    double variance = 0;
    double neighbour_covariance = 0;
    for (int64_t i = 0; i < count; ++i) {
      variance += (values[i] - mean) * (values[i] - mean) / count;
      neighbour_covariance += (values[i] - mean) * (values[(i + 1) % count] - mean) / count;
    }
    const double margin = 5 / std::sqrt(count);
    REQUIRE(std::abs(mean - expected.mean) <= margin * expected.stddev);
    REQUIRE(std::abs(std::sqrt(variance) - expected.stddev) <= margin * expected.stddev);
    REQUIRE(std::abs(neighbour_covariance) <= margin * variance);
    REQUIRE(*std::min_element(values.begin(), values.end()) >= expected.lowest);
    REQUIRE(*std::max_element(values.begin(), values.end()) <= expected.highest);
  }
}

TEST_CASE_METHOD(KernelTest, "A shard gets the values of its place in the whole", "[device]") {
  op::Random how{.low = -2, .high = 9, .key = {5, 6}};
  how.distribution = GENERATE(Distribution::uniform, Distribution::normal, Distribution::truncated_normal,
                              Distribution::integers, Distribution::bernoulli);
  const Array whole = sampled(how, {13, 7, 301}, DType::f32);
  for (const Array& part : {whole.narrow(0, 3, 9), whole.narrow(1, 2, 3), whole.narrow(2, 1, 290),
                            whole.narrow(2, 5, 90, 3), whole.select(2, 7).transpose(0, 1)}) {
    CAPTURE(how.distribution, part.shape());
    how.first_index = part.offset();
    how.index_strides = part.strides();
    REQUIRE_NEAR(sampled(how, part.shape(), DType::f32), doubles_of(part), 0);
  }
}

TEST_CASE("Random dtypes differ by rounding, and a uniform value stays below its bound", "[device]") {
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  const op::Random normal{.distribution = Distribution::normal};
  REQUIRE_NEAR(sampled(normal, {999}, dtype), doubles_of(cast(sampled(normal, {999}, DType::f64), dtype)), 0);

  // Two steps of the dtype wide, so that a quarter of the values would round up to the bound.
  const double width = dtype == DType::f32 ? 0x1p-22 : dtype == DType::f16 ? 0x1p-9 : 0x1p-6;
  for (const double high : {2.0, -1.0}) {
    const Doubles values = doubles_of(sampled({.low = high - width, .high = high}, {999}, dtype));
    REQUIRE(*std::max_element(values.begin(), values.end()) == high - width / 2);
    REQUIRE(*std::min_element(values.begin(), values.end()) == high - width);
  }
}

}  // namespace
}  // namespace tessera::test::kernels_random_test
