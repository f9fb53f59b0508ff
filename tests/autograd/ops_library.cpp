#include <cmath>
#include <numbers>

#include "autograd/modes.h"
#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_library {

using namespace tessera;

namespace {

using Tensors = std::vector<Tensor>;

Reduction reduction(const test::Numbers& n) { return static_cast<Reduction>(n[0]); }
Tensors both(const std::pair<Tensor, Tensor>& pair) { return {pair.first, pair.second}; }

#define OF_ONE(f) OP(#f, f(a))
#define OF_TWO(f) OP(#f, f(a, b))
#define METHOD(f, ...) OP(#f, a.f(__VA_ARGS__))

// clang-format off
const test::OperationTable operations = {
    METHOD(tan), METHOD(asin), METHOD(acos), METHOD(atan), METHOD(sinh), METHOD(cosh), METHOD(asinh), METHOD(acosh),
    METHOD(atanh), METHOD(exp2), METHOD(log2), METHOD(log10), METHOD(logit), METHOD(erfc), METHOD(erfinv),
    METHOD(lgamma), METHOD(digamma), METHOD(trunc), METHOD(frac), METHOD(deg2rad), METHOD(rad2deg),
    METHOD(atan2, b), METHOD(hypot, b), METHOD(logaddexp, b), METHOD(copysign, b), METHOD(fmod, b),
    OP("logit clamped", logit(a, 0.25)),
    OP("round to decimals", round(a, n[0])),
    OP("div", {div(a, b, RoundingMode::trunc), div(a, b, RoundingMode::floor)}),
    OP("fmax and fmin", {fmax(a, b), fmin(a, b)}),
    OP("addcmul", addcmul(a, b, c, 2)),
    OP("addcdiv", addcdiv(a, b, c, 0.5)),
    OP("lerp", {lerp(a, b, c), a.clone().lerp_(b, c)}),

    OP("and, or, xor and not", {a & b, a | b, a ^ b, ~a}),
    OP("shifts", {bitwise_left_shift(a, b), bitwise_right_shift(a, b)}),
    OP("signbit and infinities", {signbit(a), isposinf(a), isneginf(a)}),
    METHOD(logical_xor, b), OF_TWO(isin),
    OP("isclose", isclose(a, b, 0.125, 0.125, n.flag(0))),

    OP("count, nansum and nanmean", {count_nonzero(a, n[0]), nansum(a, n[0]), nanmean(a, n[0], true)}),
    OP("var_mean", both(var_mean(a, n[0], {.correction = 0}))),
    OP("std_mean", both(std_mean(a, n[0], {.keepdim = true}))),
    OP("aminmax", both(aminmax(a, n[0]))),
    OP("kthvalue", kthvalue(a, n[0], n[1], n.flag(2))),
    OP("quantile", quantile(a, b, {n[0], n[0] == 0, static_cast<QuantileInterpolation>(n[1])})),
    OP("quantile of all", quantile(a, 0.25)),

    METHOD(dot, b), OF_TWO(mv), OF_TWO(inner), OF_TWO(kron), METHOD(trace),
    OP("addmm", addmm(a, b, c, n[0], 0.5)),
    OP("addmv", addmv(a, b, c)),
    OP("tensordot", tensordot(a, b, n[0])),
    OP("tensordot pairs", tensordot(a, b, {2, 0}, {0, 1})),
    OP("bilinear", bilinear(a, b, c, d)),
    OP("cross", cross(a, b, n[0])),
    OP("diag", diag(a, n[0])),
    OP("diag_embed", diag_embed(a, n[0], n[1], n[2])),
    OP("block_diag", block_diag({a, b, c})),
    OP("cdist", cdist(a, b, n[0])),
    OP("cdist by product", cdist(a, b, 2, CdistMode::use_mm_for_euclid_dist)),
    OP("pairwise_distance", pairwise_distance(a, b, {.p = n.divided(0, 1)})),

    OP("movedim", movedim(a, {n[0], n[1]}, {n[2], n[3]})),
    OP("broadcast_tensors", broadcast_tensors({a, b})),
    OP("vsplit", vsplit(a, n[0])), OP("hsplit", hsplit(a, n[0])), OP("dsplit", dsplit(a, n[0])),
    OP("hsplit at", hsplit(a, {2})),
    OP("vstack", vstack({a, b})), OP("hstack", hstack({a, b})), OP("dstack", dstack({a, b})),
    OP("column_stack", column_stack({a, b})),
    OP("cartesian_prod", cartesian_prod({a, b, c})),
    OP("flipud and fliplr", {flipud(a), fliplr(a)}),
    OP("rot90", rot90(a, n[0], {2, 0})),
    OP("channel_shuffle", channel_shuffle(a, n[0])),
    METHOD(take, b),
    OP("take_along_dim", take_along_dim(a, b, n[0])),
    OP("triangle indices", {tril_indices(n[0], n[1], n[2], {.device = a.device()}),
                            triu_indices(n[0], n[1], n[2], {.device = a.device()})}),

    OF_ONE(mish), OF_ONE(selu), OF_ONE(softsign), OF_ONE(hardtanh), OF_ONE(hardshrink), OF_ONE(softshrink),
    OF_ONE(tanhshrink), OF_TWO(prelu),
    OP("celu", celu(a, 0.5)),
    OP("threshold", threshold(a, 0.5, 3)),
    OP("softmin", softmin(a, n[0])),
    OP("instance_norm", instance_norm(a, {}, {}, b, c)),
    OP("instance_norm moving", {instance_norm(a, b, c, {}, {}, n.flag(0), 0.25), b, c}),
    OP("local_response_norm", local_response_norm(a, n[0], {.alpha = 0.5})),

    OP("margin_ranking_loss", margin_ranking_loss(a, b, c, {0.25, reduction(n)})),
    OP("hinge_embedding_loss", hinge_embedding_loss(a, b, {.reduction = reduction(n)})),
    OP("cosine_embedding_loss", cosine_embedding_loss(a, b, c, {-0.5, reduction(n)})),
    OP("soft_margin_loss", soft_margin_loss(a, b, {.reduction = reduction(n)})),
    OP("multilabel_soft_margin_loss", multilabel_soft_margin_loss(a, b, {c, reduction(n)})),
    OP("multi_margin_loss", multi_margin_loss(a, b, {n[0], 0.75, c, Reduction::none})),
    OP("triplet_margin_loss", triplet_margin_loss(a, b, c, {.swap = true, .reduction = reduction(n)})),
    OP("binary_cross_entropy", binary_cross_entropy(a, b, {c, reduction(n)})),
    OP("poisson_nll_loss", poisson_nll_loss(a, b, {.full = true, .reduction = reduction(n)})),
    OP("gaussian_nll_loss", gaussian_nll_loss(a, b, c, {.full = true, .reduction = reduction(n)})),
};
// clang-format on

#undef OF_ONE
#undef OF_TWO
#undef METHOD

TensorOptions doubles() { return {.dtype = DType::f64, .device = test::device()}; }

namespace program {
Tensor mish(const Tensor& x) { return x * 2; }
double own_mish_at(double value) { return mish(tensor({value})).item<double>(); }
}  // namespace program

}  // namespace

TEST_CASE("library functions, matrix helpers, statistics and margin losses match PyTorch", "[device][math]") {
  test::check_operations("ops_library", operations);
}

TEST_CASE("library functions keep their digits where a formula would lose them", "[device]") {
  const Tensor tiny = tensor({1e-30}, doubles());
  for (const Tensor& y : {tan(tiny), asin(tiny), atan(tiny), sinh(tiny), asinh(tiny), atanh(tiny), erfinv(erf(tiny))}) {
    test::require_close(y, {1e-30}, {.rtol = 1e-14});
  }
  const Tensor tails = tensor({0x1p-50, 0x1p-20, 0x1p-3}, doubles());
  test::require_close(erfc(erfinv(1 - tails)), tails, {.rtol = 1e-13});
  test::require_close(logaddexp(tensor({1e4, -HUGE_VAL}, doubles()), tensor({1e4, -HUGE_VAL}, doubles())),
                      {1e4 + std::numbers::ln2, -HUGE_VAL}, {.rtol = 1e-15});
  const Tensor whole = arange(-20, 21, {.dtype = DType::f32, .device = test::device()});
  CHECK(equal(log2(exp2(whole)), whole));
  // 2^53 + 1 is not a double.
  const Tensor large = tensor({-(int64_t{1} << 53) - 1}, {.device = test::device()});
  CHECK(div(large * 3 - 2, 3, RoundingMode::trunc).item<int64_t>() == large.item<int64_t>());
  CHECK(fmod(large, 2).item<int64_t>() == -1);
}

TEST_CASE("tensor functions leave calls on numbers and a program's own mish alone") {
  static_assert(std::is_same_v<decltype(atan2(1, 2.0) + fmod(3.0, 2) + hypot(3, 4) + tan(1.0) + trunc(1.5)), double>);
  CHECK(div(7, 2).quot == 3);
  CHECK(program::own_mish_at(1.5) == 3);
}

TEST_CASE("bitwise assignments edit in place, and floating operands are refused", "[device]") {
  const Tensor mask = tensor({true, true, false, false}, {.device = test::device()});
  const Tensor other = tensor({true, false, true, false}, {.device = test::device()});
  mask ^= other;
  mask |= ~other;
  mask[0] |= true;
  mask &= other;
  CHECK(mask.to_vector<bool>() == std::vector{true, false, true, false});
  REQUIRE_ERROR(mask &= 3, "&=", "i64", "bool");
  REQUIRE_ERROR(mask & 0.5, "bitwise_and", "f32");
}

TEST_CASE("addcmul_ may take its target as a factor, and new_ methods follow their tensor", "[device]") {
  const Tensor leaf = tensor({2.0, 3.0}, doubles()).requires_grad_();
  const Tensor x = leaf.clone();
  x.addcmul_(x, x, 2).addcdiv_(x.new_ones({2}), x.new_full({}, 4)).sum().backward();
  test::require_close(x, {10.25, 21.25});
  test::require_close(leaf.grad(), {9, 13});
  CHECK(x.new_empty({3}).dtype() == DType::f64);
  test::require_close(x.new_zeros({3}), zeros({3}, doubles()));
}

TEST_CASE("cdist in recomputed blocks equals the direct formula", "[device][heavy]") {
  const Tensor a = randn({5, 1024}, {.device = test::device(), .requires_grad = true});
  const Tensor b = randn({1024, 1024}, {.device = test::device()});
  const Tensor distances = cdist(a, b, 1);
  distances.sum().backward();
  const NoGradGuard no_grad;
  test::require_close(distances[4], abs(a[4] - b).sum(1));
  test::require_close(a.grad()[4], sign(a[4] - b).sum(0));
}

TEST_CASE("losses are finite at the ends of their ranges, and refuse a column against a row", "[device]") {
  const Tensor p = tensor({0.0, 1.0, 0.0, 1.0}, doubles()).requires_grad_();
  const Tensor losses =
      binary_cross_entropy(p, tensor({0.0, 1.0, 1.0, 0.0}, doubles()), {.reduction = Reduction::none});
  losses.sum().backward();
  test::require_close(losses, {0, 0, 100, 100});
  test::require_close(p.grad(), {0, 0, -1e12, 1e12}, {.rtol = 1e-7});
  CHECK(std::isnan(binary_cross_entropy(p + 1, p).item<double>()));
  CHECK(std::isnan(gaussian_nll_loss(p, p, -p).item<double>()));
  test::require_close(soft_margin_loss(1000 * p, -ones_like(p)), {500 + std::numbers::ln2 / 2});
  REQUIRE_ERROR(hinge_embedding_loss(p.unsqueeze(1), p), "hinge_embedding_loss", "[4, 1]", "[4]");
}

}  // namespace ops_library
