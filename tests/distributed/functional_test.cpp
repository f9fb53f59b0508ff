// The differentiable collectives, against one rank that holds every rank's tensor.

#include "distributed/functional.h"

#include "autograd/custom.h"
#include "autograd/grad.h"
#include "autograd/graph.h"
#include "tests/distributed/zero_support.h"

namespace functional_test {

using namespace tessera;
using dist::ProcessGroup;
using dist::ReduceOp;
using Tensors = std::vector<Tensor>;

namespace {

constexpr int ranks = 3;

struct Collective {
  const char* name;
  /// `x` has a slice for each rank.
  Tensor (*call)(const Tensor& x, const ProcessGroup& group);
  /// What `rank` gets, where `all[r]` is rank r's x.
  Tensor (*expected)(const Tensor& all, int rank);
};

std::vector<Collective> collectives() {
  return {
      {"all_reduce", [](const Tensor& x, const ProcessGroup& group) { return dist::all_reduce(x, group); },
       [](const Tensor& all, int) { return all.sum(0); }},
      {"all_reduce, avg",
       [](const Tensor& x, const ProcessGroup& group) { return dist::all_reduce(x, ReduceOp::avg, group); },
       [](const Tensor& all, int) { return all.mean(0); }},
      {"all_gather", [](const Tensor& x, const ProcessGroup& group) { return stack(dist::all_gather(x, group)); },
       [](const Tensor& all, int) { return all; }},
      {"all_gather, of which one part is used",
       [](const Tensor& x, const ProcessGroup& group) { return dist::all_gather(x, group)[1]; },
       [](const Tensor& all, int) { return all[1]; }},
      {"reduce_scatter",
       [](const Tensor& x, const ProcessGroup& group) { return dist::reduce_scatter(x.unbind(), group); },
       [](const Tensor& all, int rank) { return all.sum(0)[rank]; }},
      {"reduce_scatter, avg",
       [](const Tensor& x, const ProcessGroup& group) {
         return dist::reduce_scatter(x.unbind(), ReduceOp::avg, group);
       },
       [](const Tensor& all, int rank) { return all.mean(0)[rank]; }},
      {"all_to_all",
       [](const Tensor& x, const ProcessGroup& group) { return stack(dist::all_to_all(x.unbind(), group)); },
       [](const Tensor& all, int rank) { return all.select(1, rank); }},
  };
}

/// Each rank has another loss.
Tensor loss_of(const Tensor& y, int rank) {
  return sin(y * test::zero::noise(y.shape(), 10 + rank, y.options())).sum();
}

/// The gradient, and that of a penalty on it.
Tensors two_orders(const Tensor& loss, const Tensor& x) {
  const Tensor first = grad({loss}, {x}, {.create_graph = true})[0];
  square(first).sum().backward();
  return {first, x.grad()};
}

}  // namespace

TEST_CASE("functional: collectives and two orders of their gradients match one rank", "[ranks]") {
  const int64_t length = GENERATE(2, 0);
  test::on_ranks(ranks, [&](ProcessGroup& group) {
    for (const Collective& collective : collectives()) {
      const TensorOptions options{.dtype = DType::f64, .device = group.device()};
      const Tensor all = test::zero::noise({ranks, length, ranks}, 1, options).transpose(1, 2).requires_grad_();
      Tensor total = zeros({}, options);
      for (int rank = 0; rank < ranks; ++rank) total = total + loss_of(collective.expected(all, rank), rank);
      const Tensors expected = two_orders(total, all);

      const Tensor x = all[group.rank()].detach().requires_grad_();
      const Tensor y = collective.call(x, group);
      test::expect_close(y, collective.expected(all, group.rank()), {.atol = 1e-12}, collective.name);
      const Tensors actual = two_orders(loss_of(y, group.rank()), x);
      for (const size_t order : {0, 1})
        test::expect_close(actual[order], expected[order][group.rank()], {.atol = 1e-11}, collective.name);
    }
  });
}

TEST_CASE("functional: a rank that sends no gradient still takes part, also in a graph", "[ranks]") {
  test::on_ranks(2, [](ProcessGroup& group) {
    auto step = graph([&](const Tensor& values) {
      const Tensor x = values.detach().requires_grad_();
      const Tensor sum = dist::all_reduce(x, group);
      const auto forward = [&](FunctionContext&) { return sum.clone(); };
      const auto silent = [](FunctionContext&, const Tensor&) { return Tensors{Tensor()}; };
      return grad({group.rank() == 0 ? square(sum) : custom_op("silent", {sum}, forward, silent)}, {x})[0];
    });
    for (int value = 1; value < 6; ++value) {
      test::expect_close(step(full({1}, 1.0 * value, {.device = group.device()})), {4.0 * value});
    }
    RANK_REQUIRE(step.stats().replays > 0);
  });
}

TEST_CASE("functional: bad arguments are named", "[ranks]") {
  test::on_ranks(2, [](ProcessGroup& group) {
    const Tensor x = full({2}, 1.0 + group.rank(), {.device = group.device(), .requires_grad = true});
    RANK_REQUIRE_ERROR(dist::all_reduce(x, ReduceOp::max, group), "all_reduce", "not differentiable", "detach()");
    test::expect_close(dist::all_reduce(x.detach(), ReduceOp::max, group), {2, 2});
    RANK_REQUIRE_ERROR(dist::reduce_scatter({x, x}, ReduceOp::min, group), "reduce_scatter", "not differentiable");
    RANK_REQUIRE_ERROR(dist::all_to_all({x}, group), "all_to_all", "1 tensors for 2 ranks");
    RANK_REQUIRE_ERROR(dist::all_to_all({x, x[0]}, group), "[2] and []");
    RANK_REQUIRE_ERROR(dist::all_gather({}, group), "all_gather", "undefined");

    const Tensor y = x * 2;
    y.register_hook([&](const Tensor& gradient) {
      Tensor sum = gradient.clone();
      group.all_reduce(sum);
      return sum;
    });
    RANK_REQUIRE_ERROR(grad({square(y).sum()}, {x}, {.create_graph = true}), "all_reduce", "lose the history");
  });
}

}  // namespace functional_test
