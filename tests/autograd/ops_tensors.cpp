#include <array>
#include <cmath>

#include "autograd/modes.h"
#include "core/dispatch/work_counter.h"
#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_tensors {

using namespace tessera;

namespace {

std::vector<int64_t> every_second(const test::Numbers& n, size_t first) {
  std::vector<int64_t> picked;
  for (size_t index = first; index < n.all.size(); index += 2) picked.push_back(n[index]);
  return picked;
}

Tensor with_tripled_diagonal(const Tensor& x, const test::Numbers& n) {
  Tensor copy = x.clone();
  copy.diagonal(n[0], n[1], n[2]).mul_(3);
  return copy;
}

test::Outputs both(const ValuesAndIndices& first, const ValuesAndIndices& second) {
  return {first.values, first.indices, second.values, second.indices};
}

constexpr std::array<double, 8> orders{1, 2, 3, 0.5, -1, HUGE_VAL, -HUGE_VAL, 0};

#define EINSUM(equation, ...) OP("einsum " equation, einsum(equation, {__VA_ARGS__}))

const test::OperationTable operations = {
    OP("repeat", a.repeat(n.all)),
    OP("tile", tile(a, n.all)),
    OP("repeat_interleave", repeat_interleave(a, n[0], n.all.size() > 1 ? n[1] : std::optional<int64_t>())),
    OP("repeat_interleave by counts", repeat_interleave(a, b, n.all.empty() ? std::optional<int64_t>() : n[0])),
    OP("repeat_interleave to a size", a.repeat_interleave(b, 0, 6)),
    OP("roll", roll(a, every_second(n, 0), every_second(n, 1))),
    OP("roll flattened", a.roll(n[0])),
    OP("unfold", a.unfold(n[0], n[1], n[2])),
    OP("tensor_split", tensor_split(a, n[0], n[1])),
    OP("tensor_split at", tensor_split(a, n.all, 1)),
    OP("diagonal", diagonal(a, n[0], n[1], n[2])),
    OP("diagonal edited", with_tripled_diagonal(a, n)),
    OP("atleast", {atleast_1d(a), atleast_2d(a), atleast_3d(a)}),
    OP("meshgrid", meshgrid({a, b, c}, n.flag(0) ? MeshgridIndexing::xy : MeshgridIndexing::ij)),
    OP("linspace", linspace(n.divided(0, 10), n.divided(1, 10), n[2], a.options())),
    OP("eye", eye(n[0], n[1], a.options())),

    OP("prod", {prod(a, n[0]), a.prod(n[0], true)}),
    OP("prod of all", prod(a)),
    OP("cumprod", cumprod(a, n[0])),
    OP("cummax and cummin", both(cummax(a, n[0]), cummin(a, n[0]))),
    OP("median", both(median(a, n[0]), a.median(n[0], true))),
    OP("median of all", median(a)),
    OP("diff", diff(a, n[0], n[1])),
    OP("diff with ends", diff(a, 2, 1, b, c)),

    EINSUM("ij,jk->ik", a, b),
    EINSUM("bhqd, bhkd -> bhqk", a, b),
    EINSUM("...ij,...j", a, b),
    EINSUM("iji->j", a),
    EINSUM("ii", a),
    EINSUM("bA", a),
    EINSUM("i...->i", a),
    EINSUM("i,j->ji", a, b),
    EINSUM("ij,jk,k->i", a, b, c),
    EINSUM("abc,ad,ab->db", a, b, c),
    EINSUM("ij,j->", a, b),
    EINSUM(",i->i", a, b),
    OP("mm", mm(a, b)),
    OP("bmm", bmm(a, b)),
    OP("outer", outer(a, b)),
    OP("baddbmm", baddbmm(a, b, c, n.divided(0, 2), 0.25)),
    OP("solve_triangular", solve_triangular(a, b, {n.flag(0), n.flag(1), n.flag(2)})),
    OP("vector_norm", vector_norm(a, orders.at(n[0]), n.from(1), n.all.size() > 1)),

    OP("xlogy", a.xlogy(b)),
    OP("nan_to_num", nan_to_num(a, 2, 3, -4)),
    OP("nan_to_num to the limits", a.nan_to_num()),
    OP("clamp by tensors", {clamp(a, b, c), clamp_min(a, b), clamp(a, {}, c), a.clone().clamp_(b, c)}),
    OP("add and sub with alpha", {a.add(b, 3), a.sub(b, 3)}),
};

#undef EINSUM

/// The mean and the variance, which 40,000 draws give to within about 1% of the spread.
void require_moments(const Tensor& draws, double mean, double variance) {
  const Tensor wide = draws.to(DType::f64);
  CHECK(std::abs(wide.mean().item<double>() - mean) < 0.02 * std::sqrt(variance));
  CHECK(std::abs(wide.var().item<double>() / variance - 1) < 0.06);
}

}  // namespace

TEST_CASE("rearranging, scans, einsum and the other tensor operations match PyTorch", "[device][math][heavy]") {
  test::check_operations("ops_tensors", operations);
}

TEST_CASE("methods and free functions are the same operations") {
  const Tensor x = tensor({{0.25, -1.5, 2.5}, {3.0, 0.0, HUGE_VAL}});
  const Tensor y = tensor({{0.25, 2.0, -1.0}, {0.5, 0.0, 4.0}});
  const auto same = [](const Tensor& a, const Tensor& b) {
    return a.dtype() == b.dtype() && test::mismatch(a, b, {.atol = 0}).empty();
  };
#define SAME(name, ...) CHECK(same(x.name(__VA_ARGS__), tessera::name(x __VA_OPT__(, ) __VA_ARGS__)));
  // clang-format off
  SAME(abs) SAME(sign) SAME(floor) SAME(ceil) SAME(round) SAME(square) SAME(relu) SAME(reciprocal) SAME(sqrt)
  SAME(rsqrt) SAME(exp) SAME(expm1) SAME(log) SAME(log1p) SAME(sin) SAME(cos) SAME(tanh) SAME(erf) SAME(sigmoid)
  SAME(logical_not) SAME(isnan) SAME(isinf) SAME(isfinite) SAME(logical_and, y) SAME(logical_or, y) SAME(pow, 3)
  SAME(floor_divide, y) SAME(remainder, y) SAME(maximum, y) SAME(minimum, y) SAME(clamp, 0, 1) SAME(clamp, 1)
  SAME(clamp_max, 1) SAME(lerp, y, 0.25) SAME(softmax, 1) SAME(log_softmax, 1) SAME(tril, 1) SAME(triu, 1)
  SAME(matmul, y.t()) SAME(sum) SAME(sum, 1, true) SAME(mean, 0) SAME(var, 1) SAME(std, 1) SAME(logsumexp, 1)
  SAME(amax, 1) SAME(amin, 1) SAME(any, 0) SAME(all, 0) SAME(max) SAME(min) SAME(argmax, 1) SAME(argmin, 1)
  SAME(cumsum, 1) SAME(flatten) SAME(reshape, {3, 2}) SAME(unsqueeze, 1) SAME(squeeze) SAME(transpose, 0, 1)
  SAME(permute, {1, 0}) SAME(flip, 1) SAME(argwhere) SAME(gather, 1, y.argsort()) SAME(index_select, 1, tensor({2}))
  SAME(scatter_add, 1, y.argsort(), y)
  // clang-format on
#undef SAME
                                          CHECK(same(stack({x.add(y), x.sub(y), x.mul(y), x.div(y), x.neg()}),
                                                     stack({x + y, x - y, x * y, x / y, -x})));
  CHECK(same(stack({x.eq(y), x.ne(y), x.lt(y), x.le(y), x.gt(y), x.ge(y)}),
             stack({x == y, x != y, x<y, x <= y, x> y, x >= y})));
  CHECK(same(stack({max(x, y), min(x, y), x.where(y > 0, 7)}),
             stack({maximum(x, y), minimum(x, y), where(y > 0, x, 7)})));
  test::require_close(cat({max(y, 1).values, min(y, 1).values, topk(y, 1).values[0], sort(y).values[0], unbind(y)[1]}),
                      {2, 4, -1, 0, 2, -1, 0.25, 2, 0.5, 0, 4});
  CHECK((y.equal(y) && !y.equal(x) && y.allclose(y + 0.01, 0, 0.02) && !y.allclose(y + 0.01)));
  CHECK(y.flatten().view_as(x).t().reshape_as(x)[0].expand_as(x).type_as(arange(1)).dtype() == DType::i64);
  CHECK(tensor_split(y, {2}, 1)[0].shape() == Shape{2, 2});
  CHECK(y.tensor_split({1}, 1).size() == 2);
}

TEST_CASE("rearranged results are copies, even where nothing moves") {
  const Tensor x = ones({2, 1});
  for (const Tensor& result : {x.repeat({1, 1}), x.repeat({1, 3}), x.repeat_interleave(1), x.repeat_interleave(2, 1),
                               x.roll(0, 0), x.prod(1), x.cumprod(1), x.diff(0), x.unfold(0, 1, 1), x.nan_to_num()}) {
    result.zero_();
    test::require_close(x, {1, 1});
  }
}

TEST_CASE("einsum takes the cheapest product first") {
  const Tensor matrix = ones({64, 64}, {.device = Device::meta()});
  const detail::WorkCounter counter;
  einsum("ij,jk,k->i", {matrix, matrix, matrix[0]});
  CHECK(counter.total().flops == 2 * 2 * 64 * 64);
}

TEST_CASE("products and norms follow autocast", "[device][math]") {
  const Tensor x = ones({1, 2, 2}, {.device = test::device()});
  const Tensor narrow = x.to(DType::bf16);
  const AutocastGuard autocast(DType::bf16);
  CHECK(einsum("bij,bjk", {x, narrow}).dtype() == DType::bf16);
  CHECK(x.baddbmm(x, narrow).dtype() == DType::bf16);
  CHECK(narrow.prod().dtype() == DType::f32);
  CHECK(vector_norm(narrow, 1).dtype() == DType::f32);
  test::require_close(solve_triangular(x, x * 1.001, {.upper = true}), {0, 0, 1.001, 1.001});
}

TEST_CASE("draws have the moments of their distributions", "[device]") {
  const Tensor x = empty({40000}, {.device = test::device()});
  require_moments(rand_like(x), 0.5, 1.0 / 12);
  require_moments(randn_like(x), 0, 1);
  require_moments(randint_like(x, 4), 1.5, 1.25);
  require_moments(randint_like(x, -2, 2), -0.5, 1.25);
  require_moments(x.uniform_(1, 4), 2.5, 0.75);
  require_moments(x.normal_(1, 3), 1, 9);
  require_moments(x.exponential_(4), 0.25, 1.0 / 16);
  require_moments(x.bernoulli_(0.2), 0.2, 0.16);
  require_moments(bernoulli(full_like(x, 0.7)), 0.7, 0.21);
  require_moments(normal(full_like(x, 2), 3), 2, 9);
  require_moments(normal(-1, full_like(x, 0.5)), -1, 0.25);
  CHECK(equal(bernoulli(x), x));
  CHECK(x.multinomial(5).shape() == Shape{5});

  const Tensor like = randn_like(x.to(DType::i64), {.dtype = DType::f64, .requires_grad = true});
  CHECK((like.dtype() == DType::f64 && like.device() == x.device() && like.requires_grad()));
  (normal(like, like.abs()) + like.sigmoid().bernoulli()).sum().backward();
  test::require_close(like.grad(), zeros_like(x));
  Generator first(3);
  Generator second(3);
  CHECK(equal(x.normal_(0, 1, first), randn(x.shape(), x.options(), second)));
}

TEST_CASE("the tensor operations name what does not fit") {
  const Tensor x = ones({2, 3});
  REQUIRE_ERROR(einsum("ij,jk", {x}), "einsum: ", "2 operands", "1 were given");
  REQUIRE_ERROR(einsum("ij,jk", {x, x}), "dimension 0 of operand 1", "[2, 3]", "size 3");
  REQUIRE_ERROR(einsum("ii", {x}), "dimension 1 of operand 0", "size 2");
  REQUIRE_ERROR(einsum("ijk", {x}), "'ijk'", "[2, 3]");
  REQUIRE_ERROR(einsum("i1", {x}), "stray '1'");
  REQUIRE_ERROR(einsum("...i...", {x}), "stray '.'");
  REQUIRE_ERROR(einsum("ij->k", {x}), "output", "'k'");
  REQUIRE_ERROR(einsum("ij->ii", {x}), "output", "'i'");
  REQUIRE_ERROR(einsum("i,i", {arange(2), arange(2)}), "einsum: ", "floating");
  REQUIRE_ERROR(x.repeat({2}), "repeat: ", "[2, 3]", "tile()");
  REQUIRE_ERROR(x.repeat({1, INT64_MAX}), "repeat: ");
  REQUIRE_ERROR(x.roll({1, 2}, 0), "roll: ", "[1, 2]");
  REQUIRE_ERROR(x.bmm(x), "bmm: ", "[B, N, K]");
  REQUIRE_ERROR(bernoulli(x * 2), "bernoulli: ", "from 0 to 1");
  REQUIRE_ERROR(normal(0, -x), "normal: ", "std");
  REQUIRE_ERROR(rand_like(arange(2)), "rand_like: ", "i64");
  REQUIRE_ERROR(arange(2).clamp_(x[0][0], {}), "clamp_: ", "f32", "i64");
  REQUIRE_ERROR(arange(2).add(1, 0.5), "add: ", "alpha");
}

}  // namespace ops_tensors
