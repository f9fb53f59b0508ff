#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_reductions {

using namespace tessera;

namespace {

const test::OperationTable operations = {
    OP("sum", a.sum(n.from(1), n.flag(0))),
    OP("amax", a.amax(n.from(1), n.flag(0))),
    OP("amin", a.amin(n.from(1), n.flag(0))),
    OP("mean", a.mean(n.from(1), n.flag(0))),
    OP("norm", a.norm(n.from(1), n.flag(0))),
    OP("logsumexp", a.logsumexp(n.from(1), n.flag(0))),
    OP("any", a.any(n.from(1), n.flag(0))),
    OP("all", a.all(n.from(1), n.flag(0))),
    OP("max", a.max(n[1], n.flag(0))),
    OP("min", a.min(n[1], n.flag(0))),
    OP("argmax", a.argmax(n[1], n.flag(0))),
    OP("argmin", a.argmin(n[1], n.flag(0))),
    OP("logsumexp large", a.logsumexp(1)),
    OP("var", a.var(n.from(1), {.keepdim = n.flag(0)})),
    OP("std", a.std(n.from(1), {.keepdim = n.flag(0)})),
    OP("correction", {a.var(1, {.correction = n.divided(0, 2)}), a.std(0, {.correction = n.divided(0, 2)})}),
    OP("max and min of all", {a.max(), a.min()}),
    OP("argmax and argmin of all", {a.argmax(), a.argmin(), a.argmax({}, true)}),
    OP("topk", a.topk(n[0], n[1], n.flag(2))),
};

}  // namespace

TEST_CASE("reductions match PyTorch", "[device]") { test::check_operations("ops_reductions", operations); }

TEST_CASE("long reductions neither stall nor overflow in narrow dtypes", "[device]") {
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  CAPTURE(dtype);
  constexpr int64_t count = 1 << 18;
  const Tensor x = ones({count}, {.dtype = dtype, .device = test::device()});
  const Tensor alternating = (remainder(arange(count, {.device = test::device()}), 2) * 2 + 100).to(dtype);
  CHECK(x.narrow(0, 0, 4096).sum().item<double>() == 4096);
  CHECK(x.mean().item<double>() == 1);
  CHECK(x.view({-1, 2}).mean(0)[1].item<double>() == 1);
  CHECK(x.norm().item<double>() == 512);
  CHECK(alternating.var({}, {.correction = 0}).item<double>() == Approx(1));
  CHECK((alternating * 4).std({}, {.correction = 0}).item<double>() == Approx(4));
  CHECK(x.logsumexp().item<double>() == Approx(1 + std::log(count)).epsilon(4e-3));
}

}  // namespace ops_reductions
