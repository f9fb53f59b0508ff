#include <algorithm>
#include <tuple>

#include "core/array/geometry.h"
#include "core/settings.h"
#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_indexing_test {
namespace {

using namespace detail;
using Filter = op::Resize::Filter;

/// For each element of `index` in row-major order, the row-major position in `table` that it selects.
std::vector<int64_t> selected_positions(const Array& index, int dim, const Shape& table) {
  const Doubles indices = doubles_of(index);
  const Shape strides = contiguous_strides(table);
  std::vector<int64_t> positions(indices.size());
  for (int64_t i = 0; i < index.numel(); ++i) {
    int64_t rest = i;
    for (int d = index.rank() - 1; d >= 0; rest /= index.size(d--)) {
      positions[i] += strides[d] * (d == dim ? static_cast<int64_t>(indices[i]) : rest % index.size(d));
    }
  }
  return positions;
}

class IndexingTest : public KernelTest {
 protected:
  struct Case {
    Shape table;
    int dim;
    Array index;
  };

  /// Slices of several widths, single elements from a larger table, and an index that repeats along its dimension.
  std::vector<Case> cases() {
    const auto index = [&](const Shape& stored, double limit, const Shape& shape) {
      return random(stored, DType::i64, 0, limit).expand(shape);
    };
    return {{{11, 3, 512}, 0, index({350, 1, 1}, 11, {350, 3, 512})},
            {{4, 50, 6}, 1, index({1, 300, 1}, 50, {4, 300, 6})},
            {{40, 7}, 0, index({90, 1}, 40, {90, 7})},
            {{40, 9}, 0, index({90, 1}, 40, {90, 8})},
            {{9, 40}, 1, index({1, 70}, 40, {9, 70})},
            {{310, 17}, 1, index({300, 230}, 17, {300, 230})},
            {{6, 5}, 1, index({6, 1}, 5, {6, 9})}};
  }
};

TEST_CASE_METHOD(IndexingTest, "Gather selects slices and elements", "[device]") {
  const DType dtype = GENERATE(DType::u8, DType::bf16, DType::f32, DType::i64);
  for (const auto& [shape, dim, index] : cases()) {
    CAPTURE(dtype, shape);
    const Array source = random(shape, dtype, 0, 200);
    const Doubles values = doubles_of(source);
    Doubles expected;
    for (const int64_t position : selected_positions(index, dim, shape)) expected.push_back(values[position]);
    const Array out = blank(index.shape(), dtype);
    launch(op::Gather{.dim = dim, .subject = "gather: index", .source = source, .index = index, .out = out});
    REQUIRE_NEAR(out, expected, 0);
  }
}

TEST_CASE_METHOD(IndexingTest, "ScatterAdd sums repeated targets, in order when deterministic", "[device]") {
  const bool deterministic = GENERATE(false, true);
  const DType dtype = GENERATE(DType::bf16, DType::f64);
  set_deterministic(deterministic);
  for (const auto& [shape, dim, index] : cases()) {
    CAPTURE(deterministic, dtype, shape);
    const Array source = array_of(random_doubles(index.numel(), -1e-3, 1), index.shape(), dtype);
    const Array out = random(shape, compute_type(dtype));
    const Doubles values = doubles_of(source);
    const auto positions = selected_positions(index, dim, shape);
    Doubles expected = doubles_of(out);
    for (size_t i = 0; i < values.size(); ++i) expected[positions[i]] += values[i];
    launch(op::ScatterAdd{.dim = dim, .subject = "scatter_add: index", .source = source, .index = index, .out = out});
    REQUIRE_NEAR(out, expected, deterministic && dtype == DType::f64 ? 0 : tolerance_of(out.dtype()));
  }
}

TEST_CASE("A bad index is skipped and reported", "[device]") {
  set_deterministic(GENERATE(false, true));
  const double bad = GENERATE(-1, 3);
  const Array table = array_of({1, 2, 3, 4, 5, 6}, {3, 2}, DType::f32);
  const Array index = array_of({2, bad, 2}, {3, 1}, DType::i64).expand({3, 2});
  const Array out = blank({3, 2}, DType::f32);
  const auto finish = [&](const Op& op) {
    launch(op);
    synchronize(device());
  };
  REQUIRE_ERROR(finish(op::Gather{.subject = "taking: index", .source = table, .index = index, .out = out}),
                "taking: index", text("{}", static_cast<int>(bad)));
  REQUIRE_NEAR(out, (Doubles{5, 6, 0, 0, 5, 6}), 0);
  REQUIRE_ERROR(finish(op::ScatterAdd{.subject = "adding: index", .source = table, .index = index, .out = out}),
                "adding: index");
  REQUIRE_NEAR(out, (Doubles{5, 6, 0, 0, 11, 14}), 0);
}

TEST_CASE("Arange is exact for integers", "[device]") {
  constexpr int64_t start = (int64_t{1} << 60) + 1;
  const Array integers = blank({70'001}, DType::i64);
  launch(op::Arange{.start = start, .step = -3, .out = integers});
  std::vector<int64_t> values(integers.numel());
  read_into(values.data(), DType::i64, integers);
  int64_t next = start + 3;
  REQUIRE(std::all_of(values.begin(), values.end(), [&](int64_t value) { return value == (next -= 3); }));

  const Array reals = blank({4}, DType::f16);
  launch(op::Arange{.start = 1, .step = -0.75, .out = reals});
  REQUIRE_NEAR(reals, (Doubles{1, 0.25, -0.5, -1.25}), 0);
}

Array images_like(const Array& source, bool use_channels_last) {
  return use_channels_last ? channels_last(source) : source;
}

TEST_CASE("Crop equals slicing and flipping the result of PyTorch's pad", "[device]") {
  const DType dtype = GENERATE(DType::u8, DType::f16, DType::f64);
  const Array x = array_of({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, {1, 1, 3, 4}, dtype).expand({2, 1, 3, 4});
  const Array windows = array_of({-1, -2, 0, 1, 1, 1}, {2, 3}, DType::i64);
  const Array y = blank({2, 1, 3, 5}, dtype);
  launch(op::Crop{.fill = 99, .x = x, .windows = windows, .y = y});
  REQUIRE(doubles_of(y) == Doubles{99, 99, 99, 99, 99, 99, 99, 1,  2,  3,  99, 99, 5,  6,  7,
                                   99, 99, 8,  7,  6,  99, 99, 12, 11, 10, 99, 99, 99, 99, 99});
  launch(op::Crop{.reflect = true, .x = x, .windows = windows, .y = y});
  REQUIRE(doubles_of(y) ==
          Doubles{7, 6, 5, 6, 7, 3, 2, 1, 2, 3, 7, 6, 5, 6, 7, 6, 7, 8, 7, 6, 10, 11, 12, 11, 10, 6, 7, 8, 7, 6});
}

TEST_CASE_METHOD(KernelTest, "Crop handles windows anywhere, in both layouts", "[device]") {
  const bool reflect = GENERATE(false, true);
  const Shape shape{60, 3, 19, 23};
  const Array x = images_like(random({60, 3, 9, 11}, DType::u8, 1, 255), GENERATE(false, true));
  const Array y = images_like(blank(shape, DType::u8), GENERATE(false, true));
  Doubles windows = random_doubles(shape[0] * 3, -30, 15);
  for (size_t i = 0; i < windows.size(); ++i)
    windows[i] = i % 3 == 2 ? static_cast<double>(i % 2) : std::floor(windows[i]);
  launch(op::Crop{.reflect = reflect, .x = x, .windows = array_of(windows, {shape[0], 3}, DType::i64), .y = y});

  const auto bounce = [&](int64_t position, int64_t size) {
    while (reflect && (position < 0 || position >= size))
      position = position < 0 ? -position : 2 * (size - 1) - position;
    return position;
  };
  const Doubles values = doubles_of(x);
  Doubles expected;
  for (int64_t i = 0; i < shape.numel(); ++i) {
    const int64_t plane = i / (shape[2] * shape[3]);
    const double* window = &windows[plane / shape[1] * 3];
    const int64_t j = window[2] != 0 ? shape[3] - 1 - i % shape[3] : i % shape[3];
    const int64_t row = bounce(static_cast<int64_t>(window[0]) + i / shape[3] % shape[2], 9);
    const int64_t column = bounce(static_cast<int64_t>(window[1]) + j, 11);
    expected.push_back(row >= 0 && row < 9 && column >= 0 && column < 11 ? values[(plane * 9 + row) * 11 + column] : 0);
  }
  REQUIRE_NEAR(y, expected, 0);
}

TEST_CASE("Resize equals PyTorch's antialiased interpolate", "[device]") {
  const std::vector<std::tuple<Filter, Size2, Doubles>> cases{
      {Filter::nearest, {2, 3}, {94, 67, 40, 6, 80, 53}},
      {Filter::bilinear,
       {2, 3},
       {49.3636363636, 44.5855614973, 53.1558441558, 46.6233766234, 53.5347593583, 52.3831168831}},
      {Filter::bicubic,
       {2, 3},
       {48.9749337539, 43.6516311241, 53.62418737, 46.8352901098, 55.0236259449, 51.8468205315}},
      {Filter::nearest, {6, 2}, {37, 84, 94, 40, 50, 97, 50, 97, 6, 53, 63, 9}},
      {Filter::bilinear,
       {6, 2},
       {35.023255814, 48.3953488372, 53.1104651163, 43.5813953488, 52.6550387597, 53.3042635659, 45.3488372093,
        58.7209302326, 46.4593023256, 52.1976744186, 61.023255814, 43.8604651163}},
      {Filter::bicubic,
       {6, 2},
       {33.6634151926, 48.5478165078, 54.4843788638, 41.6289555469, 53.8104395196, 53.5123245367, 43.4218474748,
        60.9607355148, 45.6871446344, 52.4687430942, 62.2497192858, 43.4467759914}},
      {Filter::nearest, {1, 10}, {13, 50, 50, 87, 23, 23, 60, 97, 97, 33}},
      {Filter::bilinear,
       {1, 10},
       {34.2631578947, 42.9184210526, 53.9342105263, 64.95, 51.7789473684, 42.3289473684, 39.7894736842, 54.5263157895,
        57.3026315789, 54.2631578947}},
      {Filter::bicubic,
       {1, 10},
       {33.9304515768, 41.9428398874, 54.6189367884, 65.194175166, 52.3599444972, 40.4225320209, 38.5868683586,
        54.447669592, 58.0924097885, 54.6283291341}},
  };
  // Each plane is the same picture plus its number, which every filter passes through.
  constexpr int planes = 6;
  Doubles pixels;
  for (int plane = 0; plane < planes; ++plane) {
    for (int i = 0; i < 35; ++i) pixels.push_back(i * 37 % 101 + plane);
  }
  const Array x = images_like(array_of(pixels, {2, 3, 5, 7}, DType::u8), GENERATE(false, true));
  const DType dtype = GENERATE(DType::f64, DType::f32);
  for (const auto& [filter, size, picture] : cases) {
    CAPTURE(dtype, filter, size.height, size.width);
    Doubles expected;
    for (int plane = 0; plane < planes; ++plane) {
      for (const double value : picture) expected.push_back(value + plane);
    }
    const Array y = images_like(blank({2, 3, size.height, size.width}, dtype), !x.is_contiguous());
    launch(op::Resize{.filter = filter, .x = x, .y = y});
    REQUIRE_NEAR(y, expected, dtype == DType::f64 ? 1e-11 : 1e-6);
  }
}

}  // namespace
}  // namespace tessera::test::kernels_indexing_test
