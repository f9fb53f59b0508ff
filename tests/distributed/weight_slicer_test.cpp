#include "distributed/weight_slicer.h"

#include "autograd/ops.h"
#include "tests/support/tensors.h"

namespace weight_slicer_test {

using namespace tessera;
using dist::SliceKind;

namespace {

using Indices = std::vector<int64_t>;

Tensor picked(const Tensor& whole, int64_t dim, const Indices& indices) {
  return whole.index_select(dim, from_vector(indices).to(whole.device()));
}

/// The indices in each [first, end).
Indices runs(const std::vector<std::pair<int64_t, int64_t>>& ranges) {
  Indices indices;
  for (const auto& [first, end] : ranges) {
    for (int64_t index = first; index < end; ++index) indices.push_back(index);
  }
  return indices;
}

Tensor normal(const Shape& shape) { return randn(shape, {.dtype = DType::f64, .device = test::device()}); }

}  // namespace

TEST_CASE("The second of two ranks gets these rows and columns of a fused weight", "[device]") {
  struct Case {
    int64_t n_cast;
    Indices of_24;
    Indices of_48;
  };
  const std::vector<Case> cases{
      {1, runs({{12, 24}}), runs({{24, 48}})},
      {2, runs({{6, 12}, {18, 24}}), runs({{12, 24}, {36, 48}})},
      {3, {4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23}, runs({{8, 16}, {24, 32}, {40, 48}})},
      {4, {3, 4, 5, 9, 10, 11, 15, 16, 17, 21, 22, 23}, runs({{6, 12}, {18, 24}, {30, 36}, {42, 48}})}};
  const Tensor weight = normal({24, 48});
  const Tensor bias = normal({48});
  for (const auto& [n_cast, of_24, of_48] : cases) {
    CAPTURE(n_cast);
    const auto plain = dist::slice_linear({weight, bias}, SliceKind::plain, 1, 2, {.n_cast = n_cast});
    CHECK((equal(plain.weight, weight) && equal(plain.bias, bias)));

    const auto column = dist::slice_linear({weight, bias}, SliceKind::column, 1, 2, {.n_cast = n_cast});
    CHECK((column.weight.shape() == Shape{12, 48} && column.bias.shape() == Shape{24}));
    CHECK((equal(column.weight, picked(weight, 0, of_24)) && equal(column.bias, picked(bias, 0, of_48))));

    const auto row = dist::slice_linear({weight, bias}, SliceKind::row, 1, 2, {.n_cast = n_cast});
    CHECK(row.weight.shape() == Shape{24, 24});
    CHECK((equal(row.weight, picked(weight, 1, of_48)) && equal(row.bias, bias)));

    const dist::SliceOptions stored_transposed{.n_cast = n_cast, .transposed = true};
    const Tensor stored = weight.t().contiguous();
    CHECK(equal(dist::slice_linear({stored}, SliceKind::column, 1, 2, stored_transposed).weight, column.weight));
    CHECK(equal(dist::slice_linear({stored}, SliceKind::row, 1, 2, stored_transposed).weight, row.weight));
  }
  const auto unequal = dist::slice_linear({weight}, SliceKind::column, 0, 2, {.parts = {16, 4, 4}});
  CHECK(equal(unequal.weight, picked(weight, 0, {0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 20, 21})));
  CHECK_FALSE(unequal.bias.defined());
}

TEST_CASE("Slices are copies, and join to the whole bit for bit", "[device]") {
  const dist::LinearWeights whole{normal({24, 24}).to(DType::bf16), normal({24})};
  const std::vector<dist::SliceOptions> choices{
      {}, {.n_cast = 2}, {.parts = {12, 6, 6}}, {.transposed = true}, {.n_cast = 4, .transposed = true}};
  for (const SliceKind kind : {SliceKind::plain, SliceKind::column, SliceKind::row}) {
    for (const int ranks : {1, 2, 3}) {
      for (const dist::SliceOptions& options : choices) {
        CAPTURE(kind, ranks, options.n_cast, options.transposed);
        std::vector<dist::LinearWeights> slices(ranks);
        for (int rank = 0; rank < ranks; ++rank) slices[rank] = dist::slice_linear(whole, kind, rank, ranks, options);
        const dist::LinearWeights joined = dist::join_linear(slices, kind, options);
        slices[0].weight.zero_();
        slices[0].bias.zero_();
        CHECK(joined.weight.dtype() == DType::bf16);
        CHECK((equal(joined.weight, whole.weight) && equal(joined.bias, whole.bias)));
      }
    }
  }
}

TEST_CASE("The slicer refuses sizes that do not divide, and names those that would") {
  const dist::LinearWeights whole{zeros({24, 50}), zeros({24})};
  const auto slice = [&](SliceKind kind, int ranks, const dist::SliceOptions& options = {}) {
    return dist::slice_linear(whole, kind, 0, ranks, options);
  };
  CHECK_THROWS_AS(slice(SliceKind::row, 4), InputError);
  REQUIRE_ERROR(slice(SliceKind::row, 4), "50 inputs", "4 ranks", "1, 2, 5, 10, 25 or 50 ranks", "48 or 52 inputs");
  REQUIRE_ERROR(slice(SliceKind::column, 3, {.n_cast = 3}), "8 outputs in one of 3 parts", "1, 2, 4 or 8", "6 or 9");
  REQUIRE_ERROR(slice(SliceKind::column, 4, {.parts = {16, 6, 2}}), "6 outputs", "1 or 2 ranks");
  REQUIRE_ERROR(slice(SliceKind::column, 2, {.n_cast = 5}), "24 outputs", "5 equal parts");
  REQUIRE_ERROR(slice(SliceKind::column, 2, {.n_cast = 0}), "n_cast 0");
  REQUIRE_ERROR(slice(SliceKind::column, 2, {.parts = {16, 4}}), "add up to 20");
  REQUIRE_ERROR(slice(SliceKind::column, 2, {.n_cast = 2, .parts = {12, 12}}), "only one");
  REQUIRE_ERROR(slice(SliceKind::column, 0), "no rank 0 among 0");
  REQUIRE_ERROR(dist::slice_linear({zeros({24})}, SliceKind::row, 0, 2), "[24]", "matrix");
  REQUIRE_ERROR(dist::join_linear({}, SliceKind::row), "no slices");
  REQUIRE_ERROR(dist::join_linear({whole, {whole.weight}}, SliceKind::row), "slice 1", "bias none");
}

}  // namespace weight_slicer_test
