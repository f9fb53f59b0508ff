#include <algorithm>
#include <numeric>

#include "core/array/geometry.h"
#include "core/array/storage.h"
#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_loops_test {
namespace {

using namespace detail;

/// For each element of `shape` in row-major order, its offset under `strides`.
std::vector<int64_t> offsets_of(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> offsets{0};
  for (int dim = 0; dim < shape.size(); ++dim) {
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < shape[dim]; ++i) finer.push_back(offset + i * strides[dim]);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

/// Reads a view without a strided kernel: its storage is copied whole, and indexed here.
Doubles read_view(const Array& view) {
  const auto stored = static_cast<int64_t>(view.storage()->bytes() / element_size(view.dtype()));
  const Doubles all = doubles_of(view.as_strided({stored}, {1}, 0));
  Doubles values;
  for (const int64_t offset : offsets_of(view.shape(), view.strides())) values.push_back(all[view.offset() + offset]);
  return values;
}

TEST_CASE_METHOD(KernelTest, "Map follows every layout across tiles and threads", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::f16, DType::bf16, DType::i32, DType::u8);
  const auto values = [&](const Shape& shape) { return random(shape, dtype, 0, 15); };
  const std::vector<std::pair<Array, Array>> cases{
      {values({50'021}), values({})},
      {values({50, 1031}), values({1031})},
      {values({17'001, 3}), values({3})},
      {values({17'001, 3}), values({17'001, 1})},
      {values({211, 257}).transpose(0, 1), values({257, 211})},
      {values({5, 3, 61, 59}).permute({0, 2, 3, 1}), values({5, 1, 1, 3})},
      {values({5, 61, 59, 3}).permute({0, 3, 1, 2}), values({3, 1, 1})},
      {values({7, 40, 400}).narrow(2, 1, 190, 2), values({7, 1, 190})},
  };
  for (const auto& [a, b] : cases) {
    CAPTURE(dtype, a.shape(), a.strides(), b.shape());
    const Doubles left = read_view(a);
    const Doubles right = read_view(b.expand(a.shape()));
    Doubles expected(left.size());
    for (size_t i = 0; i < left.size(); ++i) expected[i] = left[i] + 2 * right[i];

    const Array dense = blank(a.shape(), dtype);
    copy_into(dense, a);
    REQUIRE_NEAR(dense, left, 0);
    map_into(dense, Fn::add_product, {dense, b, 2});
    REQUIRE_NEAR(dense, expected, tolerance_of(dtype));

    const Array spaced = blank(with_inserted(a.shape(), a.rank(), 2), DType::f64).select(a.rank(), 1);
    map_into(spaced, Fn::add_product, {a, b, 2});
    REQUIRE_NEAR(spaced, expected, tolerance_of(compute_type(dtype)));
  }
}

TEST_CASE_METHOD(KernelTest, "Vector loops of elementary functions match the C library", "[device]") {
  const std::vector<std::pair<Fn, double (*)(double)>> functions{
      {Fn::exp, [](double x) { return std::exp(x); }},
      {Fn::log, [](double x) { return std::log(x); }},
      {Fn::tanh, [](double x) { return std::tanh(x); }},
      {Fn::erf, [](double x) { return std::erf(x); }},
      {Fn::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
  };
  const DType dtype = GENERATE(DType::f64, DType::f32);
  Doubles inputs = random_doubles(1000, -30, 30);
  inputs.insert(inputs.begin(), {nan, inf, -inf, 0, 1000, -1000, 1e-20});
  const Array x = array_of(inputs, {std::ssize(inputs)}, dtype);
  inputs = doubles_of(x);
  const double tolerance = dtype == DType::f64 ? 2e-15 : 1e-6;
  for (const auto& [fn, reference] : functions) {
    const Doubles actual = doubles_of(map(fn, {x}));
    const auto wrong =
        std::mismatch(inputs.begin(), inputs.end(), actual.begin(), [&, f = reference](double in, double out) {
          return out == f(in) || std::abs(out / f(in) - 1) <= tolerance || (std::isnan(out) && std::isnan(f(in)));
        });
    CAPTURE(dtype, info(fn).name, wrong.first - inputs.begin());
    REQUIRE(wrong.first == inputs.end());
  }
}

TEST_CASE_METHOD(KernelTest, "exp in f32 is accurate up to overflow and down through the subnormals", "[device]") {
  const Array x = random({100'000}, DType::f32, -110, 90);
  const Doubles inputs = doubles_of(x);
  const Doubles actual = doubles_of(map(Fn::exp, {x}));
  const auto wrong = std::mismatch(inputs.begin(), inputs.end(), actual.begin(), [](double in, double out) {
    const double exact = std::exp(in);
    if (exact > std::numeric_limits<float>::max()) return out == inf;
    return std::abs(out - exact) <= 2 * std::max(0x1p-23 * exact, 0x1p-149);
  });
  CAPTURE(wrong.first - inputs.begin());
  REQUIRE(wrong.first == inputs.end());
}

TEST_CASE_METHOD(KernelTest, "Reduce covers every choice of dimensions", "[device]") {
  using Kind = op::Reduce::Kind;
  const DType dtype = GENERATE(DType::f32, DType::bf16, DType::i32);
  const Array x = GENERATE_REF(random({3, 9, 2101}, dtype, -9, 9), random({2104, 9, 3}, dtype, -9, 9),
                               random({130, 21, 40}, dtype, -9, 9).narrow(2, 1, 19, 2).permute({1, 2, 0}));
  if (is_floating_point(dtype)) fill(x.select(0, 1).select(0, 2).select(0, 1), dtype == DType::f32 ? 11 : nan);
  const Doubles values = read_view(x);
  for (unsigned mask = 1; mask < 8; ++mask) {
    Shape kept = x.shape();
    for (int dim = 0; dim < 3; ++dim) kept[dim] = (mask >> dim & 1U) != 0 ? 1 : kept[dim];
    const auto targets = offsets_of(x.shape(), Array::empty(kept, dtype, Device::meta()).expand(x.shape()).strides());
    Doubles sums(kept.numel());
    Doubles maxima(kept.numel(), -inf);
    Doubles minima(kept.numel(), inf);
    for (size_t i = 0; i < values.size(); ++i) {
      const double value = values[i];
      sums[targets[i]] += value;
      if (value > maxima[targets[i]] || std::isnan(value)) maxima[targets[i]] = value;
      if (value < minima[targets[i]] || std::isnan(value)) minima[targets[i]] = value;
    }
    CAPTURE(dtype, x.shape(), mask);
    REQUIRE_NEAR(reduce({Kind::sum}, x, mask, compute_type(dtype)), sums, tolerance_of(compute_type(dtype)));
    REQUIRE_NEAR(reduce({Kind::max}, x, mask, dtype), maxima, 0);
    REQUIRE_NEAR(reduce({Kind::min}, x, mask, dtype), minima, 0);
  }
}

TEST_CASE_METHOD(KernelTest, "A sum of millions of f32 values stays accurate", "[device]") {
  constexpr int64_t rows = 500'000;
  const Array x = full_array({rows, 16}, 0.1, DType::f32, device());
  const auto tenth = static_cast<double>(0.1F);
  REQUIRE_NEAR(reduce({}, x, 0b11, DType::f32), Doubles{16 * rows * tenth}, 2e-6);
  REQUIRE_NEAR(reduce({.scale = 1.0 / rows}, x, 0b01, DType::f32), Doubles(16, tenth), 2e-6);
}

TEST_CASE_METHOD(KernelTest, "TopK orders long rows with ties and NaN", "[device]") {
  constexpr int64_t rows = 50;
  constexpr int64_t columns = 1100;
  Doubles values = random_doubles(rows * columns, -100, 100);
  for (double& value : values) value = value > 99.8 ? nan : std::round(value);
  const Array x = array_of(values, {rows, columns}, DType::f32);
  const bool largest = GENERATE(true, false);
  const int64_t count = GENERATE(1, 37);

  Doubles best;
  Doubles places;
  for (int64_t row = 0; row < rows; ++row) {
    const double* line = &values[row * columns];
    const auto rank = [&](int i) { return (std::isnan(line[i]) ? inf : line[i]) * (largest ? -1 : 1); };
    std::vector<int> order(columns);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int i, int j) { return rank(i) < rank(j); });
    for (int64_t i = 0; i < count; ++i) {
      best.push_back(line[order[i]]);
      places.push_back(order[i]);
    }
  }
  const Array top = blank({rows, count}, DType::f32);
  const Array indices = blank({rows, count}, DType::i64);
  launch(op::TopK{.largest = largest, .x = x, .values = top, .indices = indices});
  REQUIRE_NEAR(top, best, 0);
  REQUIRE_NEAR(indices, places, 0);
}

}  // namespace
}  // namespace tessera::test::kernels_loops_test
