// all_to_all_single, in place and differentiable.

#include <chrono>
#include <numeric>
#include <thread>

#include "autograd/grad.h"
#include "autograd/graph.h"
#include "autograd/ops.h"
#include "distributed/collectives/communicator.h"
#include "distributed/collectives/group_access.h"
#include "distributed/functional.h"
#include "tests/distributed/ranks.h"

namespace uneven_all_to_all_test {

using namespace tessera;
using dist::ProcessGroup;
using test::expect_close;

namespace {

using Sizes = std::vector<int64_t>;
/// `[from][to]` is the number of rows that one rank sends another.
using Traffic = std::vector<Sizes>;

constexpr test::Tolerance exact{.rtol = 0};

int64_t total(const Sizes& sizes) { return std::reduce(sizes.begin(), sizes.end()); }

Sizes arriving_at(const Traffic& traffic, int rank) {
  Sizes sizes;
  for (const Sizes& sent : traffic) sizes.push_back(sent[rank]);
  return sizes;
}

Tensor rows_on(const ProcessGroup& group, int64_t rows, DType dtype = DType::f32) {
  return zeros({rows, 2}, {.dtype = dtype, .device = group.device()});
}

/// Two columns, with other values on each rank.
Tensor input_of(const Traffic& traffic, int rank, Device device) {
  const int64_t rows = total(traffic[rank]);
  return arange(2 * rows, {.dtype = DType::f64, .device = device}).view({rows, 2}) * 3 + rank;
}

/// What `rank` gets, worked out from every rank's input.
Tensor gathered_for(const Traffic& traffic, const std::vector<Tensor>& inputs, int rank) {
  std::vector<Tensor> parts;
  for (size_t from = 0; from < traffic.size(); ++from) {
    const Sizes& sent = traffic[from];
    parts.push_back(inputs[from].narrow(0, std::reduce(sent.begin(), sent.begin() + rank), sent[rank]));
  }
  return cat(parts);
}

std::vector<Tensor> all_inputs(const Traffic& traffic, Device device) {
  std::vector<Tensor> inputs(traffic.size());
  for (int rank = 0; rank < std::ssize(traffic); ++rank) inputs[rank] = input_of(traffic, rank, device);
  return inputs;
}

/// Skips, outside any assertion, where too few processes were launched.
void require_ranks(int count) {
  test::on_ranks(count, [](ProcessGroup& /*group*/) {});
}

}  // namespace

TEST_CASE("all_to_all_single: PyTorch's documented example, in every dtype", "[ranks]") {
  const bool checked = GENERATE(false, true);
  const auto body = [](ProcessGroup& group) {
    const Traffic traffic{{2, 2, 1, 1}, {3, 2, 2, 2}, {2, 1, 1, 1}, {2, 2, 2, 1}};
    const std::vector<std::vector<double>> expected{
        {0, 1, 10, 11, 12, 20, 21, 30, 31}, {2, 3, 13, 14, 22, 32, 33}, {4, 15, 16, 23, 34, 35}, {5, 17, 18, 24, 36}};
    const int rank = group.rank();
    for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8}) {
      const Tensor input = (arange(total(traffic[rank])) + 10 * rank).to(group.device(), dtype);
      const Tensor output = zeros({std::ssize(expected[rank])}, input.options());
      group.all_to_all_single(output, input, arriving_at(traffic, rank), traffic[rank]);
      expect_close(output, expected[rank], exact, to_string(dtype));
    }
    const Tensor equal = zeros({4}, {.dtype = DType::i64});
    group.all_to_all_single(equal, arange(4) + 4 * rank);
    expect_close(equal, arange(4) * 4 + rank, exact);
  };
  test::on_ranks(4, body, {.check_collectives = checked});
}

TEST_CASE("all_to_all_single: parts may be empty or long, and only those for others count as sent", "[ranks]") {
  const std::vector<Traffic> cases{{{0, 0, 0}, {0, 0, 0}, {0, 0, 0}},
                                   {{1, 0, 2}, {0, 0, 0}, {3, 0, 0}},
                                   {{0, 0, 0}, {0, 4, 0}, {0, 0, 0}},
                                   {{0, 5, 0}, {0, 1, 0}, {0, 2, 0}},
                                   {{3, 70'001, 0}, {1, 33'000, 9}, {32'768, 0, 2}}};
  const auto body = [&](dist::World& world) {
    const int rank = world.rank();
    const int64_t before = world.sent_bytes();
    int64_t rows_sent = 0;
    // All are in flight at once.
    std::vector<Tensor> outputs;
    std::vector<dist::Work> handles;
    for (const Traffic& traffic : cases) {
      const Sizes arriving = arriving_at(traffic, rank);
      outputs.push_back(rows_on(world, total(arriving), DType::f64));
      handles.push_back(
          world.all_to_all_single(outputs.back(), input_of(traffic, rank, world.device()), arriving, traffic[rank]));
      rows_sent += total(traffic[rank]) - traffic[rank][rank];
    }
    RANK_REQUIRE(world.sent_bytes() - before == rows_sent * 16);
    for (size_t index = cases.size(); index-- > 0;) {
      handles[index].wait();
      if (world.device().is_meta()) continue;
      expect_close(outputs[index], gathered_for(cases[index], all_inputs(cases[index], world.device()), rank), exact);
    }
  };
  test::on_ranks(3, body);
  dist::World simulated = detail::simulated_world(1, 3);
  body(simulated);

  const Tensor alone = zeros({2});
  ProcessGroup().all_to_all_single(alone, tensor({1.0, 2.0}), {2}, {2});
  test::require_close(alone, {1, 2}, exact);
}

TEST_CASE("all_to_all_single: two orders of gradients match one rank, also where nothing arrives", "[ranks]") {
  test::on_ranks(3, [](ProcessGroup& group) {
    const Traffic traffic{{1, 0, 2}, {2, 0, 1}, {0, 0, 0}};
    const int rank = group.rank();
    const auto loss_of = [](const Tensor& y, int owner) { return sin(y * (0.1 + owner)).sum(); };
    const auto two_orders = [](const Tensor& loss, const std::vector<Tensor>& inputs, size_t own) {
      const std::vector<Tensor> first = grad({loss}, inputs, {.create_graph = true});
      square(cat(first)).sum().backward();
      return std::pair(first[own], inputs[own].grad());
    };
    const std::vector<Tensor> inputs = all_inputs(traffic, group.device());
    for (const Tensor& input : inputs) input.requires_grad_();
    Tensor whole_loss = zeros({}, inputs[0].detach().options());
    for (int owner = 0; owner < 3; ++owner)
      whole_loss = whole_loss + loss_of(gathered_for(traffic, inputs, owner), owner);
    const auto [first, second] = two_orders(whole_loss, inputs, rank);

    const Tensor x = inputs[rank].detach().t().contiguous().t().requires_grad_();
    const Tensor y = dist::all_to_all_single(x, arriving_at(traffic, rank), traffic[rank], group);
    expect_close(y, gathered_for(traffic, inputs, rank), exact);
    const auto [own_first, own_second] = two_orders(loss_of(y, rank), {x}, 0);
    expect_close(own_first, first, {.atol = 1e-12});
    expect_close(own_second, second, {.atol = 1e-11});
  });
}

TEST_CASE("all_to_all_single: a graph replays it with the sizes that it recorded", "[ranks]") {
  test::on_ranks(2, [](ProcessGroup& group) {
    const Traffic traffic{{1, 2}, {0, 3}};
    const int rank = group.rank();
    auto step = graph([&](const Tensor& x) {
      return dist::all_to_all_single(x * 2, arriving_at(traffic, rank), traffic[rank], group) + 1;
    });
    const std::vector<Tensor> inputs = all_inputs(traffic, group.device());
    for (int factor = 1; factor < 6; ++factor)
      expect_close(step(inputs[rank] * factor), gathered_for(traffic, inputs, rank) * 2 * factor + 1, exact);
    RANK_REQUIRE(step.stats().replays > 0);
  });
}

TEST_CASE("all_to_all_single: bad arguments are refused before anything is sent", "[ranks]") {
  test::on_ranks(2, [](dist::World& world) {
    const Tensor three = rows_on(world, 3);
    const Tensor four = rows_on(world, 4);
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, three), "input's 3 rows", "give input_split_sizes");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, three, {}, {1, 1}), "input_split_sizes is [1, 1]", "3 rows");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, three, {5, -1}, {1, 2}), "output_split_sizes is [5, -1]");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, three, {4}, {1, 2}), "each of 2 ranks");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, three, {2, 2}, {0, 3}), "own slice", "4 in the [4, 2] output");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, four), "overlaps");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, four.to(DType::f64)), "f32", "f64");
    RANK_REQUIRE_ERROR(world.all_to_all_single(four, three.sum()), "input is a scalar");
    RANK_REQUIRE_ERROR(dist::all_to_all_single(three, {}, {1, 2}, world), "both or neither");
    RANK_REQUIRE_ERROR(dist::all_to_all_single(three, {-1, 2}, {1, 2}, world), "output_split_sizes is [-1, 2]");
    RANK_REQUIRE_ERROR(dist::all_to_all_single(three.sum(), {}, {}, world), "scalar");
    RANK_REQUIRE_ERROR(dist::all_to_all_single({}, {}, {}, world), "all_to_all_single", "undefined");
    RANK_REQUIRE(world.sent_bytes() == 0);
  });
}

TEST_CASE("all_to_all_single: sizes that do not agree end the job, also if one of them is 0", "[ranks]") {
  require_ranks(2);
  const auto mismatched = [](int64_t sent, int64_t expected) {
    return [=](ProcessGroup& group) {
      group.all_to_all_single(rows_on(group, 2), rows_on(group, 2));
      if (group.rank() == 0) group.all_to_all_single(rows_on(group, 0), rows_on(group, sent), {0, 0}, {0, sent});
      if (group.rank() == 1) group.all_to_all_single(rows_on(group, expected), rows_on(group, 0), {expected, 0}, {});
      group.barrier();
    };
  };
  constexpr dist::RunOptions checking{.check_collectives = true};
  REQUIRE_ERROR(test::on_ranks(2, mismatched(3, 0), checking), "call number 2", "all_to_all_single of f32",
                "rank 0 sends 6 elements to rank 1, which expects 0");
  const auto other_call = [](ProcessGroup& group) {
    const Tensor two = rows_on(group, 2);
    group.rank() == 0 ? group.all_to_all_single(two, two.clone()) : group.all_to_all(two, two.clone());
  };
  REQUIRE_ERROR(test::on_ranks(2, other_call, checking), "rank 0 called all_to_all_single of f32",
                "rank 1 called all_to_all of 2 f32 per rank");
  if (test::device().is_cuda()) return;  // NCCL does not compare sizes.
  REQUIRE_ERROR(test::on_ranks(2, mismatched(3, 0)), "mismatched call");
  REQUIRE_ERROR(test::on_ranks(2, mismatched(0, 3)), "mismatched call");
}

TEST_CASE("all_to_all_single: a rank that stalls is named, even if nothing is due from it", "[ranks]") {
  require_ranks(2);
  const auto body = [](ProcessGroup& group) {
    if (group.rank() == 0) {
      const Tensor output = rows_on(group, 1);
      group.all_to_all_single(output, rows_on(group, 1), {1, 0}, {1, 0});
      output.sum().item<double>();
      return;
    }
    const detail::Alarm& alarm = detail::GroupAccess::communicator(group)->tracker().alarm();
    while (!alarm.has_rung()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  REQUIRE_ERROR(test::on_ranks(2, body, {.timeout_seconds = 2}), "rank 1 stalled", "in all_to_all_single of f32");
}

}  // namespace uneven_all_to_all_test
