#include <cmath>
#include <limits>

#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_elementwise {

using namespace tessera;

namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

const test::OperationTable operations = {
    OP("neg", -a),
    OP("abs", abs(a)),
    OP("sign", sign(a)),
    OP("floor", floor(a)),
    OP("ceil", ceil(a)),
    OP("round", round(a)),
    OP("square", square(a)),
    OP("relu", relu(a)),
    OP("exp", exp(a)),
    OP("expm1", expm1(a)),
    OP("sin", sin(a)),
    OP("cos", cos(a)),
    OP("tanh", tanh(a)),
    OP("erf", erf(a)),
    OP("sigmoid", sigmoid(a)),
    OP("isnan", isnan(a)),
    OP("isinf", isinf(a)),
    OP("isfinite", isfinite(a)),
    OP("logical_not", logical_not(a)),
    OP("sqrt", sqrt(a)),
    OP("rsqrt", rsqrt(a)),
    OP("log", log(a)),
    OP("log1p", log1p(a)),
    OP("reciprocal", reciprocal(a)),
    OP("silu", silu(a)),
    OP("gelu", gelu(a)),
    OP("gelu tanh", gelu(a, GeluForm::tanh)),

    OP("add", a + b),
    OP("promote tensors", a + b),
    OP("promote 0-dim", (a * b)),
    OP("promote 0-dims", (a * b)),
    OP("promote numbers", {a + true, a * 2, 0.5 * a}),
    OP("sub", a - b),
    OP("mul", (a * b)),
    OP("div", a / b),
    OP("floor_divide", floor_divide(a, b)),
    OP("remainder", remainder(a, b)),
    OP("pow", pow(a, b)),
    OP("maximum", maximum(a, b)),
    OP("minimum", minimum(a, b)),
    OP("same operand twice", {(a * a), a + a}),

    OP("add number", {a + 3, 0.25 + a}),
    OP("sub number", {a - 3, 0.25 - a, 2 - a}),
    OP("mul number", {a * 3, -0.3 * a}),
    OP("div number", {a / 3, 0.75 / a}),
    OP("floor_divide number", {floor_divide(a, 2), floor_divide(a, -0.75), floor_divide(5, a)}),
    OP("remainder number", {remainder(a, 2), remainder(a, -0.75)}),
    OP("remainder of number", remainder(5, a)),
    OP("pow whole", pow(a, n[0])),
    OP("pow halves", pow(a, n.divided(0, 2))),
    OP("pow of number", {pow(2, a), pow(0.5, a)}),
    OP("maximum number", maximum(a, 1)),
    OP("minimum number", minimum(0.5, a)),
    OP("clamp", clamp(a, -0.5, 1)),
    OP("clamp one side", {clamp(a, 1), clamp(a, {}, 0.5)}),
    OP("clamp crossed", clamp(a, 1, 0)),
    OP("lerp", {lerp(a, b, 0.25), lerp(a, b, 1.5)}),

    OP("compare", {a == b, a != b, (a < b), a <= b, (a > b), a >= b}),
    OP("compare number", {a == 1, a != 0.5, (a < 0.5), 1 <= a, (1.5 > a), 0 >= a}),
    OP("logical", {logical_and(a, b), logical_or(a, b)}),
    OP("where", where(a, b, c)),
    OP("where number", {where(a, b, 2), where(a, -0.5, b), where(a, 1, 0), where(a, 0.5, 2)}),

    OP("copy_", a.copy_(b)),
    OP("add_", a.add_(b)),
    OP("sub_", a.sub_(b)),
    OP("mul_", a.mul_(b)),
    OP("div_", a.div_(b)),
    OP("add_ alpha", a.add_(b, 3)),
    OP("sub_ alpha", a.sub_(b, 0.5)),
    OP("lerp_", a.lerp_(b, 0.75)),
    OP("fill_", a.fill_(3)),
    OP("zero_", a.zero_()),
    OP("clamp_", a.clamp_(0, 1)),
    OP("edit by whole numbers", a.add_(2, 3).mul_(2).sub_(1)),
    OP("edit by fractions", a.add_(0.5).div_(4)),
    OP("compound assignment", (((a += b) *= b) -= 1) /= 2),
    OP("edit by itself", a.add_(a)),
    OP("scale by itself", a.mul_(a)),
    OP("edit by own transpose", a.sub_(a.t())),
};

}  // namespace

TEST_CASE("elementwise operations match PyTorch", "[device]") { test::check_operations("ops_elementwise", operations); }

TEST_CASE("i64 arithmetic is exact beyond the range of a double", "[device]") {
  constexpr int64_t big = (int64_t{1} << 60) + 1;
  const Tensor x = from_vector<int64_t>({big, big - 1}).to(test::device());
  CHECK((x + 2).to_vector<int64_t>() == std::vector<int64_t>{big + 2, big + 1});
  CHECK((x == big).to_vector<bool>() == std::vector<bool>{true, false});
  CHECK(remainder(x, 2).to_vector<int64_t>() == std::vector<int64_t>{1, 0});
  CHECK(floor_divide(x, 1)[0].item<int64_t>() == big);
  CHECK(clamp(x, big)[1].item<int64_t>() == big);
  CHECK(x.sum().item<int64_t>() == 2 * big - 1);
  CHECK(x.argmin().item<int64_t>() == 1);
  CHECK(full_like(x, big)[1].item<int64_t>() == big);
  CHECK(arange(big, big + 2, {.device = test::device()}).to_vector<int64_t>() == std::vector<int64_t>{big, big + 1});
}

TEST_CASE("integer division by a zero element gives 0", "[device]") {
  const Tensor x = tensor({7, -7}, {.device = test::device()});
  test::require_close(floor_divide(x, zeros_like(x)), std::vector<double>{0, 0});
  test::require_close(remainder(x, zeros_like(x)), std::vector<double>{0, 0});
}

TEST_CASE("tiny results keep their relative precision", "[device]") {
  const test::Tolerance relative = {.rtol = 1e-5};
  const Tensor tiny = full({1}, 1e-10, {.device = test::device()});
  for (const Tensor& y : {expm1(tiny), log1p(tiny), tanh(tiny), sin(tiny), 2 * silu(tiny), 2 * gelu(tiny)}) {
    test::require_close(y, std::vector{1e-10}, relative);
  }
  test::require_close(sigmoid(full_like(tiny, -40)), std::vector{std::exp(-40.0)}, relative);
}

TEST_CASE("equal and allclose compare whole tensors", "[device]") {
  const Tensor x = tensor({{1.0, 2.0}, {3.0, infinity}}, {.dtype = DType::f64, .device = test::device()});
  const Tensor nan = x * 0;
  CHECK(equal(x, x.t().contiguous().t()));
  CHECK(equal(x.slice(0, 0, 0), nan.slice(0, 0, 0)));
  CHECK_FALSE(equal(x, x.t()));
  CHECK_FALSE(equal(x, x.flatten()));
  CHECK_FALSE(equal(nan, nan));

  CHECK(allclose(x, x * (1 + 9e-6)));
  CHECK_FALSE(allclose(x, x * (1 + 2e-5)));
  CHECK(allclose(x, x + 0.4, 0, 0.5));
  CHECK(allclose(x, x * 2, 0.5, 0));
  CHECK_FALSE(allclose(x * 2, x, 0.5, 0));
  CHECK_FALSE(allclose(x, -x, 10, 10));
  CHECK_FALSE(allclose(nan, nan));
}

}  // namespace ops_elementwise
