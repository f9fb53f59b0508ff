#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_shapes {

using namespace tessera;

namespace {

TensorOptions beside(const Tensor& x) { return {.device = x.device()}; }

/// Returns `result` once the edits in the other arguments have run.
template <class... Edits>
Tensor after(const Tensor& result, const Edits&... /*edits*/) {
  return result;
}

std::vector<Tensor> default_dtypes(const TensorOptions& on) {
  return {zeros({2}, on),      ones({2}, on), eye(2, on),      full({2}, 3, on), full({2}, 0.5, on),
          full({2}, true, on), arange(3, on), arange(2.5, on), arange(1, 4, on), arange(0, 1, 0.25, on)};
}

std::vector<Tensor> literals(const TensorOptions& on) {
  return {tensor({1.5, 2.0}, on), tensor({1, 2}, on), tensor({true, false}, on), tensor({{1, 2, 3}, {4, 5, 6}}, on)};
}

Tensor edit_twice(const Tensor& a, const Tensor& b) {
  a[0].add_(b);
  a.select(1, 1).zero_();
  return a;
}

Tensor edit_flat_view(const Tensor& a) { return after(a, a.view({-1}).slice(0, 1, 5).mul_(3)); }

Tensor stale_view(const Tensor& a, const Tensor& b) {
  const Tensor row = a[1];
  return after(row, a.mul_(b));
}

Tensor sibling_view(const Tensor& a, const Tensor& b) {
  const Tensor column = a.select(1, 2);
  a[0].add_(b, 2);
  return exp(column);
}

const test::OperationTable operations = {
    OP("zeros ones full", {zeros(n.all, a.options()), ones(n.all, a.options()), full(n.all, 3, a.options())}),
    OP("empty", empty(n.all, a.options()).zero_()),
    OP("like", {zeros_like(a), ones_like(a), full_like(a, 2)}),
    OP("empty_like", empty_like(a).zero_()),
    OP("eye", eye(n[0], a.options())),
    OP("arange", arange(n[0], n[1], n[2], a.options())),
    OP("arange fractions", arange(-1, 1, 0.3, a.options())),
    OP("default dtypes", default_dtypes(beside(a))),
    OP("literals", literals(beside(a))),
    OP("from_vector", from_vector<int32_t>({1, 0, 3, 4, 5, 6}, {2, 3}, a.options())),

    OP("to", a.to(static_cast<DType>(n[0]))),
    OP("to rounds", {a.to(DType::f16).to(DType::f32), a.to(DType::bf16).to(DType::f32), a.to(DType::boolean)}),
    OP("to truncates", {a.to(DType::i64), a.to(DType::i32)}),
    OP("to device and dtype", (a.device().is_meta() ? a : a.cpu()).to(a.device(), DType::f32)),
    OP("clone", a.clone()),
    OP("contiguous", a.contiguous()),
    OP("detach", a.detach() * a),

    OP("view", a.contiguous().view(n.all)),
    OP("reshape", a.reshape(n.all)),
    OP("flatten", a.flatten(n[0], n[1])),
    OP("unflatten", a.unflatten(n[0], n.from(1))),
    OP("squeeze", a.squeeze(n.all)),
    OP("unsqueeze", a.unsqueeze(n[0])),
    OP("transpose", a.transpose(n[0], n[1])),
    OP("t", a.t()),
    OP("permute", a.permute(n.all)),
    OP("expand", a.expand(n.all)),
    OP("narrow", a.narrow(n[0], n[1], n[2])),
    OP("slice", a.slice(n[0], n[1], n[2], n[3])),
    OP("slice open", {a.slice(1, 1), a.slice(1, {}, -1), a.slice(1, {}, {}, 2)}),
    OP("select", a.select(n[0], n[1])),
    OP("subscript", {a[1], a[-1][0]}),
    OP("split", a.split(n[0], n[1])),
    OP("split_with_sizes", a.split_with_sizes(n.from(1), n[0])),
    OP("chunk", a.chunk(n[0], n[1])),
    OP("unbind", a.unbind(n[0])),
    OP("some pieces unused", a.chunk(3, 2)[1] * a.unbind(1)[2].narrow(1, 0, 1).unsqueeze(2)),

    OP("gather", a.gather(n[0], b)),
    OP("index_select", a.index_select(n[0], b)),
    OP("flip", a.flip(n.all)),
    OP("cat", cat({a, b, a}, n[0])),
    OP("stack", stack({a, b, a}, n[0])),
    OP("join one", {cat({a}), stack({a})}),
    OP("pad", pad(n.all.size() > 3 ? a : a[0], n.from(1), {.mode = static_cast<PadMode>(n[0])})),
    OP("pad value", pad(a, n.all, {.value = 3})),

    OP("edit select", after(a, a[1].mul_(b))),
    OP("edit slice", after(a, a.slice(0, {}, {}, 2).copy_(b))),
    OP("edit transpose", after(a, a.t().slice(0, 1).t().sub_(b.sum()))),
    OP("edit unsqueeze", after(a, a.unsqueeze(0).permute({1, 0, 2}).add_(b))),
    OP("edit twice", edit_twice(a, b)),
    OP("edit nothing", after(a, a.slice(0, 1, 1).mul_(b))),
    OP("edit from sibling", after(a, a[0].add_(a[1]))),
    OP("shift", after(a, a.slice(0, 1).copy_(a.slice(0, 0, -1)))),
    OP("add shifted", after(a, a.slice(0, 1).add_(a.slice(0, 0, -1)))),
    OP("edit flat view", edit_flat_view(a.contiguous())),
    OP("view of an edited base", stale_view(a, b)),
    OP("view of an edited sibling", sibling_view(a, b)),
};

}  // namespace

TEST_CASE("creation, conversions, views and copies match PyTorch", "[device]") {
  test::check_operations("ops_shapes", operations);
}

TEST_CASE("views share their base's data, and copies do not", "[device]") {
  const Tensor x = zeros({2, 3}, {.device = test::device()});
  const std::vector<Tensor> views = {x.view({6}),
                                     x.reshape({3, 2}),
                                     x.flatten(),
                                     x.unflatten(1, {3, 1}),
                                     x.squeeze(),
                                     x.unsqueeze(1),
                                     x.t(),
                                     x.permute({1, 0}),
                                     x.expand({2, 2, 3}),
                                     x.narrow(1, 1, 2),
                                     x.slice(1, 1),
                                     x[1],
                                     x.split(2, 1)[1],
                                     x.chunk(2)[0],
                                     x.unbind()[1],
                                     x.detach(),
                                     x.contiguous(),
                                     x.to(DType::f32),
                                     x.t().unflatten(0, {1, 3})};
  const std::vector<Tensor> copies = {
      x.clone(),      x.t().flatten(),  x.t().contiguous(),    x.flip(0), cat({x}), stack({x}),
      pad(x, {0, 0}), x.to(DType::f64), x.unsqueeze(0).sum(0), x + 0};
  x.fill_(1);
  for (size_t i = 0; i < views.size(); ++i) {
    CAPTURE(i);
    CHECK(views[i].min().item<float>() == 1);
  }
  for (size_t i = 0; i < copies.size(); ++i) {
    CAPTURE(i);
    CHECK(copies[i].max().item<float>() == 0);
  }
}

TEST_CASE("a tensor describes its layout as PyTorch does", "[device]") {
  const Tensor x = zeros({2, 3, 5}, {.device = test::device()});
  const Tensor y = x.permute({2, 0, 1}).slice(0, 1, {}, 2);
  CHECK(x.strides() == Shape{15, 5, 1});
  CHECK(y.shape() == Shape{2, 2, 3});
  CHECK(y.strides() == Shape{2, 15, 5});
  CHECK(y.size(-1) == 3);
  CHECK(y.dim() == 3);
  CHECK(y.numel() == 12);
  CHECK(x.expand({4, 2, 3, 5}).strides() == Shape{0, 15, 5, 1});
  CHECK_FALSE(y.is_contiguous());
  CHECK(zeros_like(y).is_contiguous());
  CHECK(x.narrow(0, 1, 1).transpose(0, 1).is_contiguous());
}

}  // namespace ops_shapes
