#include <cmath>

#include "autograd/graph.h"
#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_indexing {

using namespace tessera;
using namespace tessera::indexing;

namespace {

/// Reads an index as tests/oracle/ops_indexing.py writes it.
std::vector<TensorIndex> decode(const test::Numbers& n, const std::vector<Tensor>& tensors) {
  enum class Kind : uint8_t { none, ellipsis, integer, slice, flag, tensor };
  std::vector<TensorIndex> indices;
  size_t next = 0;
  size_t next_tensor = 0;
  const auto bound = [&] { return n[next++] == 99 ? std::optional<int64_t>() : n[next - 1]; };
  while (next < n.all.size()) {
    const auto kind = static_cast<Kind>(n[next++]);
    if (kind == Kind::none) indices.emplace_back(None);
    if (kind == Kind::ellipsis) indices.emplace_back(Ellipsis);
    if (kind == Kind::integer) indices.emplace_back(n[next++]);
    if (kind == Kind::slice) indices.emplace_back(Slice{bound(), bound(), bound()});
    if (kind == Kind::flag) indices.emplace_back(n.flag(next++));
    if (kind == Kind::tensor) indices.emplace_back(tensors.at(next_tensor++));
  }
  return indices;
}

test::Outputs index_and_edit(const Tensor& x, const IndexList& indices) {
  const Tensor copy = x.clone();
  copy.index(indices).mul_(2);
  return {x.index(indices), copy};
}

test::Outputs with_coordinates(const Tensor& x) {
  std::vector<Tensor> results = where(x);
  results.insert(results.begin(), nonzero(x));
  return results;
}

UniqueOptions everything(const test::Numbers& n) {
  return {.return_inverse = true, .return_counts = true, .dim = n.all.empty() ? std::optional<int64_t>() : n[0]};
}

test::Outputs listed(const std::tuple<Tensor, Tensor, Tensor>& results) {
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

const test::OperationTable operations = {
    OP("index", index_and_edit(a, decode(n, {b, c, d}))),
    OP("index with masks", index_and_edit(a, decode(n, {b, c, d}))),
    OP("assign", a.clone().index_put_(decode(n, {c, d, e}), b)),
    OP("assign with masks", a.index_put(decode(n, {c, d, e}), b)),
    OP("assign a number", a.index_put(decode(n, {b, c, d}), 2.5)),
    OP("assign a number with masks", a.clone().index_put_(decode(n, {b, c, d}), 2.5)),
    OP("accumulate", a.clone().index_put_(decode(n, {c, d, e}), b, true)),
    OP("accumulate with masks", a.index_put(decode(n, {c, d, e}), b, true)),

    OP("scatter", scatter(a, n[0], b, c)),
    OP("scatter_ a number", a.clone().scatter_(n[0], b, 3)),
    OP("index_copy", index_copy(a, n[0], b, c)),
    OP("index_add", index_add(a, n[0], b, c, 2)),
    OP("index_fill", a.index_fill(n[0], b, c)),
    OP("index_fill_ a number", a.clone().index_fill_(n[0], b, 3)),
    OP("masked_fill_", a.clone().masked_fill_(b, c)),
    OP("masked_scatter", masked_scatter(a, b, c)),
    OP("masked_select", masked_select(a, b)),

    OP("nonzero", with_coordinates(a)),
    OP("searchsorted", searchsorted(a, b, {.right = n.flag(0)})),
    OP("searchsorted by a sorter", searchsorted(a, b, {.sorter = argsort(a)})),
    OP("bucketize", bucketize(b, a, {.out_int32 = true, .right = n.flag(0)})),
    OP("unique", listed(unique(a, everything(n)))),
    OP("unique_consecutive", listed(unique_consecutive(a, everything(n)))),
    OP("one_hot", one_hot(a, 5)),
    OP("one_hot of any width", one_hot(a)),
    OP("bincount", bincount(a, {}, n[0])),
    OP("bincount of weights", bincount(a, b)),
    OP("histc", histc(a, n[0], n.divided(1, 1), n.divided(2, 1))),
};

Tensor counting(const Shape& shape) {
  return arange(shape.numel(), {.dtype = DType::f32, .device = test::device()}).view(shape);
}

}  // namespace

TEST_CASE("indexing, scattering and searching match PyTorch", "[device][heavy]") {
  test::check_operations("ops_indexing", operations);
}

TEST_CASE("indices are spelled as in LibTorch", "[device]") {
  const Tensor x = counting({2, 3, 4});
  test::require_close(x.index({0, "...", Slice(None, None, 2)}), {0, 2, 4, 6, 8, 10});
  CHECK(x.index({None, Ellipsis, -1}).shape() == Shape{1, 2, 3});
  CHECK(x.index({}).shape() == x.shape());
  // The index tensors here are on the CPU, wherever x is.
  test::require_close(x.index({1, tensor({-1, 0}), tensor({1, 2})}), {21, 14});
  test::require_close(x.index(where(x > 21)), {22, 23});
  x.index_put_({Slice(), Slice(1), Slice(1)}, tensor({7, 8, 9}).view({1, 1, 1, 3}));
  test::require_close(x[1], {12, 13, 14, 15, 16, 7, 8, 9, 20, 7, 8, 9});
}

TEST_CASE("an element that is written twice takes the last value, which alone gets a gradient", "[device]") {
  const Tensor index = tensor({2, 0, 2, 2}, {.device = test::device()});
  const Tensor values = (counting({4}) + 10).requires_grad_();
  for (const Tensor& result : {counting({3}).index_put_({index}, values), counting({3}).scatter_(0, index, values),
                               counting({3}).index_copy_(0, index, values)}) {
    test::require_close(result, {11, 1, 13});
    values.set_grad({});
    result.sum().backward();
    test::require_close(values.grad(), {0, 1, 0, 1});
  }
}

TEST_CASE("writes keep large integers, and may read the tensor that they edit", "[device]") {
  constexpr int64_t large = (int64_t{1} << 60) + 1;
  const Tensor index = tensor({1, 1}, {.device = test::device()});
  const Tensor integers = full({3}, large, {.device = test::device()});
  integers.index_add_(0, index, index).index_put_({index + 1}, -large);
  CHECK(integers.to_vector<int64_t>() == std::vector<int64_t>{large, large + 2, -large});

  const Tensor x = counting({4});
  test::require_close(x.index_put_({Slice(1)}, x.index({Slice(None, -1)})), {0, 0, 1, 2});
  test::require_close(x.index_put_({arange(3, -1, -1)}, x), {2, 1, 0, 0});
  test::require_close(x.masked_scatter_(x < 2, x), {2, 2, 1, 0});
  test::require_close(x.scatter_add_(0, index, x), {2, 6, 1, 0});
  test::require_close(unique(x.index_put_({0}, 6)), {0, 1, 6});
  test::require_close(unique_consecutive(x), {6, 1, 0});
}

TEST_CASE("graph: masks assign and tensors index with no host read", "[device]") {
  const Tensor weight = ones({3}, {.device = test::device(), .requires_grad = true});
  auto step = graph([&](const Tensor& x, const Tensor& rows) {
    weight.set_grad({});
    const Tensor y = x * weight;
    y.index_put_({y < 0}, 0).index_put_({y.sum(1) > 10}, weight);
    const Tensor picked = y.index({rows});
    picked.sum().backward();
    return picked;
  });
  const Tensor x = counting({3, 3}) - 2;
  for (int call = 0; call < 3; ++call) step(x * -1, tensor({1, 1}, {.device = test::device()}));
  const int64_t replays = step.stats().replays;
  test::require_close(step(x, tensor({-1, 1}, {.device = test::device()})), {1, 1, 1, 1, 2, 3});
  test::require_close(weight.grad(), {2, 3, 4});
  CHECK(step.stats().replays == replays + 1);
  REQUIRE_ERROR(step(x, tensor({-4, 1}, {.device = test::device()})).cpu(), "index: position -4", "below 3");
}

TEST_CASE("operations whose shapes depend on the data say so in a graph and on meta") {
  using Function = Tensor (*)(const Tensor&);
  const std::map<std::string, Function> functions = {
      {"index", [](const Tensor& x) { return x.index({x > 0}); }},
      {"index_put", [](const Tensor& x) { return x.index_put({x > 0}, x.slice(0, 1)); }},
      {"nonzero", [](const Tensor& x) { return x.nonzero(); }},
      {"where", [](const Tensor& x) { return where(x)[0]; }},
      {"masked_select", [](const Tensor& x) { return x.masked_select(x > 0); }},
      {"unique", [](const Tensor& x) { return x.unique(); }},
      {"unique_consecutive", [](const Tensor& x) { return x.unique_consecutive(); }},
      {"bincount", [](const Tensor& x) { return x.bincount(); }},
      {"one_hot", [](const Tensor& x) { return one_hot(x); }},
      {"repeat_interleave", [](const Tensor& x) { return x.repeat_interleave(x); }},
      {"tensor_split", [](const Tensor& x) { return tensor_split(x, x)[0]; }},
  };
  for (const auto& [name, function] : functions) {
    auto step = graph([call = function](const Tensor& x) { return call(x); });
    REQUIRE_ERROR(step(arange(3)), name + ": ", "graph", "depends on the data");
    REQUIRE_ERROR(function(arange(3, {.device = Device::meta()})), name + ": ", "meta", "depends on the data");
  }
  auto step = graph([](const Tensor& x) { return x.index({x[0]}); });
  REQUIRE_ERROR(step(arange(3)), "index: ", "unsqueeze(0)");
}

TEST_CASE("indexing names what does not fit") {
  const Tensor x = ones({2, 3});
  REQUIRE_ERROR(x.index({0, 0, 0}), "index: ", "3 dimensions", "[2, 3]");
  REQUIRE_ERROR(x.index({None, 0, -4}), "index -4", "dimension 1", "[2, 3]");
  REQUIRE_ERROR(x.index({Ellipsis, "..."}), "more than one ellipsis");
  REQUIRE_ERROR(x.index({"1:3"}), "\"1:3\"", "Slice(1, 3)");
  REQUIRE_ERROR(x.index({Slice(None, None, -1)}), "step is -1", "flip()");
  REQUIRE_ERROR(x.index({x}), "f32", "i64, i32 or bool");
  REQUIRE_ERROR(x.index({Tensor()}), "index: ", "undefined");
  REQUIRE_ERROR(x.index({x[0] > 0}), "mask [3]", "[2, 3]", "dimension 0");
  REQUIRE_ERROR(x.index({tensor({0, 1}), tensor({0, 1, 2})}), "index: ", "[2] and [3]");
  // The merged position, 3, would be in range.
  REQUIRE_ERROR(x.index({tensor({0}), tensor({3})}), "index: position 3", "below 3");
  REQUIRE_ERROR(ones({0}).index({tensor({0})}), "index: ", "size 0");
  REQUIRE_ERROR(x.index_put_({x > 0}, ones({5})), "index_put_: ", "[5]", "[6]");
  REQUIRE_ERROR(x.clone().requires_grad_().index_put_({0}, 1), "index_put_: ", "NoGradGuard");
  REQUIRE_ERROR(x.expand({2, 2, 3}).index_put_({tensor({0})}, 1), "index_put_: ", "expanded");
  REQUIRE_ERROR(x.scatter(0, full({1, 1}, 2), 1), "scatter: index 2", "below 2");
  REQUIRE_ERROR(x.index_add(0, tensor({-1}), ones({1, 3})), "index_add: index -1");
  REQUIRE_ERROR(x.index_copy(0, tensor({0}), ones({2, 3})), "index_copy: ", "[2, 3]", "[1, 3]");
  REQUIRE_ERROR(x.masked_scatter(x > 0, ones({5})), "masked_scatter: ", "too short");
  REQUIRE_ERROR(one_hot(tensor({4}), 4), "one_hot: index 4", "below 4");
  REQUIRE_ERROR(bincount(tensor({1, -1})), "bincount: value -1");
  REQUIRE_ERROR(histc(tensor({1.0, HUGE_VAL})), "histc: ", "finite");
  REQUIRE_ERROR(x.repeat_interleave(tensor({1, 2}), 0, 4), "repeat_interleave: ", "output_size -1");
  test::require_close(x, {1, 1, 1, 1, 1, 1});
}

}  // namespace ops_indexing
