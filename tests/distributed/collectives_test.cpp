#include <cmath>
#include <limits>
#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "autograd/ops.h"
#include "core/dispatch/launch.h"
#include "core/memory.h"
#include "distributed/collectives/group_access.h"
#include "distributed/mesh.h"
#include "tests/distributed/ranks.h"

namespace collectives_test {

using namespace tessera;
using dist::ProcessGroup;
using dist::ReduceOp;
using test::expect_close;

namespace {

constexpr test::Tolerance exact{.rtol = 0};

Tensor values_on(const ProcessGroup& group, const std::vector<double>& values, DType dtype = DType::f32) {
  return from_vector(values, {std::ssize(values)}, {.dtype = DType::f64}).to(group.device(), dtype);
}

Tensor filled(const ProcessGroup& group, int64_t count, double value, DType dtype = DType::f32) {
  return full({count}, value, {.dtype = dtype, .device = group.device()});
}

std::vector<int> world_ranks(const ProcessGroup& group) {
  std::vector<int> ranks(group.size());
  for (int rank = 0; rank < group.size(); ++rank) ranks[rank] = group.global_rank(rank);
  return ranks;
}

class LaunchNames : public detail::LaunchObserver {
 public:
  void on_launch(const detail::Launch& work) override {
    names.push_back(work.op.name());
    proceed(work);
  }
  std::vector<std::string> names;
};

}  // namespace

TEST_CASE("every collective gives the values worked out by hand, in every dtype", "[ranks]") {
  const bool checked = GENERATE(false, true);
  const auto body = [](ProcessGroup& group) {
    const int rank = group.rank();
    const double r = rank;
    for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8}) {
      const std::string what = to_string(dtype);
      // The ranks hold {1, 9, 0}, {2, 7, 3} and {3, 5, 6}.
      const auto own = [&] { return values_on(group, {1 + r, 9 - 2 * r, 3 * r}, dtype); };
      std::vector<std::pair<ReduceOp, std::vector<double>>> reductions = {
          {ReduceOp::sum, {6, 21, 9}}, {ReduceOp::max, {3, 9, 6}}, {ReduceOp::min, {1, 5, 0}}};
      if (is_floating_point(dtype)) reductions.push_back({ReduceOp::avg, {2, 7, 3}});
      for (const auto& [op, expected] : reductions) {
        // NCCL scales each term of an average before it adds them.
        const test::Tolerance tolerance = op == ReduceOp::avg ? test::Tolerance{} : exact;
        const Tensor all = own();
        const Tensor one = own();
        const Tensor part = filled(group, 1, 0, dtype);
        group.all_reduce(all, op);
        group.reduce(one, 1, op);
        group.reduce_scatter(part, own(), op);
        expect_close(all, expected, tolerance, "all_reduce " + what);
        expect_close(one, rank == 1 ? expected : own().to_vector<double>(), tolerance, "reduce " + what);
        expect_close(part, std::vector{expected[rank]}, tolerance, "reduce_scatter " + what);
      }

      const Tensor shared = own();
      group.broadcast(shared, 2);
      expect_close(shared, {3, 5, 6}, exact, "broadcast " + what);
      const Tensor whole = filled(group, 9, 0, dtype);
      group.all_gather(whole, own());
      expect_close(whole, {1, 9, 0, 2, 7, 3, 3, 5, 6}, exact, "all_gather " + what);
      const Tensor column = filled(group, 3, 0, dtype);
      group.all_to_all(column, own());
      expect_close(column, std::vector<std::vector<double>>{{1, 2, 3}, {9, 7, 5}, {0, 3, 6}}[rank], exact, what);
    }
  };
  test::on_ranks(3, body, {.check_collectives = checked});
}

TEST_CASE("reductions treat booleans, NaN and 16-bit sums with care", "[ranks]") {
  test::on_ranks(4, [](dist::World& world) {
    const int rank = world.rank();
    const Tensor any = values_on(world, {1, rank == 2 ? 1.0 : 0.0, 0}, DType::boolean);
    const Tensor all = any.clone();
    world.all_reduce(any);
    world.all_reduce(all, ReduceOp::min);
    expect_close(any, {1, 1, 0}, exact);
    expect_close(all, {1, 0, 0}, exact);
    if (world.backend() == dist::Backend::nccl) return;  // NCCL does its own arithmetic.

    // Added one at a time in bf16, each 1 would be lost. In f16, the sum before the division would overflow.
    const Tensor sum = filled(world, 1, std::vector{256.0, 1.0, 1.0, 0.0}[rank], DType::bf16);
    const Tensor mean = filled(world, 1, 60000, DType::f16);
    world.all_reduce(sum);
    world.all_reduce(mean, ReduceOp::avg);
    expect_close(sum, std::vector{258.0}, exact);
    expect_close(mean, std::vector{60000.0}, exact);

    for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
      const Tensor values = filled(world, 4, 1);
      values[rank].fill_(std::numeric_limits<double>::quiet_NaN());
      world.all_reduce(values, op);
      expect_close(values, std::vector<double>(4, std::nan("")), exact);
    }
  });
}

TEST_CASE("large collectives work in place, allocate no tensor and agree bit for bit", "[ranks]") {
  test::on_ranks(3, [](ProcessGroup& group) {
    constexpr int64_t count = 150'001;
    const Tensor ramp = arange(3 * count, {.dtype = DType::f32, .device = group.device()});
    const Tensor whole = ramp * (group.rank() + 1);
    const Tensor part = whole.narrow(0, group.rank() * count, count);
    const Tensor rough = sin(whole);
    reset_peak_memory_stats(group.device());
    group.reduce_scatter(part, whole);
    group.all_gather(whole, part);
    group.all_reduce(rough);
    const MemoryStats memory = memory_stats(group.device());
    RANK_REQUIRE(memory.peak_allocated_bytes == memory.allocated_bytes);
    expect_close(whole, ramp * 6, exact);
    expect_close(rough, sin(ramp) + sin(ramp * 2) + sin(ramp * 3), {.atol = 1e-5});

    const Tensor first = rough.clone();
    group.broadcast(first, 0);
    expect_close(rough, first, exact);
  });
}

TEST_CASE("empty tensors, host tensors and bytes of any length pass through a group", "[ranks]") {
  test::on_ranks(3, [](ProcessGroup& group) {
    const Tensor none = filled(group, 0, 0);
    group.all_reduce(none);
    group.reduce(none, 1);
    group.broadcast(none, 1);
    group.all_gather(none, none);
    group.reduce_scatter(none, none);
    group.all_to_all(none, none);
    if (group.rank() == 0) group.send(none, 1);
    if (group.rank() == 1) group.recv(none, 0);
    group.barrier();

    const Tensor host = full({2}, group.rank());
    group.all_reduce(host);
    expect_close(host, {3, 3}, exact);

    const std::vector<std::string> texts = {"", std::string("a\0b", 3), std::string(70'000, 'x')};
    RANK_REQUIRE(group.all_gather_bytes(texts[group.rank()]) == texts);
  });
}

TEST_CASE("ranks may wait for their handles in different orders, across groups", "[ranks]") {
  test::on_ranks(4, [](ProcessGroup& group) {
    const ProcessGroup pair = group.subgroup({group.rank() % 2, group.rank() % 2 + 2});
    std::vector<Tensor> values;
    std::vector<dist::Work> handles;
    for (int index = 0; index < 6; ++index) {
      values.push_back(filled(group, 20'000, index + group.rank()));
      handles.push_back((index % 2 == 0 ? group : pair).all_reduce(values.back()));
    }
    for (int step = 0; step < 6; ++step) {
      const int index = (group.rank() % 2 == 0 ? step + group.rank() : 5 - step) % 6;
      handles[index].wait();
      const int expected = index % 2 == 0 ? 4 * index + 6 : 2 * index + 2 + 2 * (group.rank() % 2);
      expect_close(values[index], filled(group, 20'000, expected), exact);
    }
  });
}

TEST_CASE("neighbours that both send before they receive get their messages in order", "[ranks]") {
  const bool checked = GENERATE(false, true);
  const auto body = [](ProcessGroup& group) {
    constexpr int64_t count = 100'000;  // Too large for a transport to buffer.
    const int next = (group.rank() + 1) % 3;
    const int previous = (group.rank() + 2) % 3;
    std::vector<dist::Work> sends;
    for (int message = 0; message < 2; ++message) {
      for (const int to : {next, previous}) {
        sends.push_back(group.send(filled(group, count, 100 * group.rank() + 10 * to + message), to));
      }
    }
    for (const int from : {previous, next}) {
      for (int message = 0; message < 2; ++message) {
        const Tensor received = filled(group, count, -1);
        group.recv(received, from);
        expect_close(received, filled(group, count, 100 * from + 10 * group.rank() + message), exact);
      }
    }
  };
  test::on_ranks(3, body, {.check_collectives = checked});
}

TEST_CASE("subgroups keep the order that they list, and nest", "[ranks]") {
  test::on_ranks(5, [](ProcessGroup& group) {
    const std::vector<int> listed = group.rank() % 2 == 0 ? std::vector{4, 0, 2} : std::vector{3, 1};
    const ProcessGroup sub = group.subgroup(listed);
    RANK_REQUIRE(world_ranks(sub) == listed);
    RANK_REQUIRE(listed[sub.rank()] == group.rank());
    const Tensor gathered = filled(group, sub.size(), -1);
    sub.all_gather(gathered, filled(group, 1, group.rank()));
    expect_close(gathered, std::vector<double>(listed.begin(), listed.end()), exact);

    // Ranks {0, 4}, {2} and {1, 3}.
    const ProcessGroup inner = sub.subgroup(sub.rank() == 2 ? std::vector{2} : std::vector{1, 0});
    const Tensor first = filled(group, 1, group.rank());
    inner.broadcast(first, 0);
    RANK_REQUIRE(first.item<int>() == std::vector{0, 1, 2, 1, 0}[group.rank()]);
  });
}

TEST_CASE("a mesh puts tensor ranks next to each other and stages furthest apart", "[ranks]") {
  test::on_ranks(8, [](ProcessGroup& group) {
    const dist::Mesh mesh(group, {.tensor = 2, .pipeline = 2});
    if (group.rank() == 5) {
      RANK_REQUIRE(world_ranks(mesh.tensor()) == std::vector{4, 5});
      RANK_REQUIRE(world_ranks(mesh.data()) == std::vector{5, 7});
      RANK_REQUIRE(world_ranks(mesh.pipeline()) == std::vector{1, 5});
    }
    RANK_REQUIRE((mesh.pipeline().rank() * 2 + mesh.data().rank()) * 2 + mesh.tensor().rank() == group.rank());
    const Tensor sum = filled(group, 1, group.rank());
    for (const ProcessGroup& axis : {mesh.tensor(), mesh.data(), mesh.pipeline()}) axis.all_reduce(sum);
    RANK_REQUIRE(sum.item<int>() == 28);

    RANK_REQUIRE_ERROR(dist::Mesh(group, {.tensor = 3}), "tensor 3", "8 ranks");
    RANK_REQUIRE_ERROR(dist::Mesh(group, {.data = 2, .pipeline = 2}), "data 2 x", "8 ranks");
    RANK_REQUIRE_ERROR(dist::Mesh(group, {.pipeline = 0}), "at least 1");
  });
}

TEST_CASE("bad arguments are refused before anything is sent", "[ranks]") {
  test::on_ranks(2, [](dist::World& world) {
    const Tensor four = filled(world, 4, 1);
    const Tensor two = filled(world, 2, 1);
    RANK_REQUIRE_ERROR(world.all_reduce(Tensor()), "all_reduce", "undefined");
    RANK_REQUIRE_ERROR(world.all_reduce(four.view({2, 2}).t()), "contiguous");
    RANK_REQUIRE_ERROR(world.all_reduce(four.to(DType::i32), ReduceOp::avg), "avg", "i32");
    RANK_REQUIRE_ERROR(world.all_reduce(four.to(Device::meta())), "meta");
    RANK_REQUIRE_ERROR(world.broadcast(four, 2), "root is 2", "0 to 1");
    RANK_REQUIRE_ERROR(world.all_gather(four, four.clone()), "4 elements", "need 8");
    RANK_REQUIRE_ERROR(world.all_gather(four, two.to(DType::f64)), "f64", "f32");
    RANK_REQUIRE_ERROR(world.reduce_scatter(four.narrow(0, 1, 2), four), "overlaps");
    RANK_REQUIRE_ERROR(world.all_to_all(four, four), "overlaps");
    RANK_REQUIRE_ERROR(world.all_to_all(four, two), "multiple");
    RANK_REQUIRE_ERROR(world.send(two, world.rank()), "this rank");
    RANK_REQUIRE_ERROR(world.recv(two, -1), "peer is -1");
    RANK_REQUIRE_ERROR(world.subgroup({1 - world.rank()}), "names this rank");
    RANK_REQUIRE_ERROR(world.subgroup({0, 1, 1}), "twice");
    RANK_REQUIRE(world.sent_bytes() == 0);
    world.all_reduce(two);
    expect_close(two, {2, 2}, exact);
  });
}

TEST_CASE("sent bytes are those of ring algorithms, in a real world and a simulated one", "[ranks]") {
  const auto body = [](dist::World& world) {
    const int rank = world.rank();
    const Tensor whole = filled(world, 100, 1);
    const Tensor part = filled(world, 25, 1);
    int64_t before = 0;
    const auto sent = [&](dist::Work work) {
      work.wait();
      return world.sent_bytes() - std::exchange(before, world.sent_bytes());
    };
    LaunchNames launches;
    RANK_REQUIRE(sent(world.all_reduce(whole)) == 600);
    RANK_REQUIRE(launches.names == std::vector<std::string>{"all_reduce"});
    RANK_REQUIRE(sent(world.all_gather(whole, part)) == 300);
    RANK_REQUIRE(sent(world.reduce_scatter(part, whole)) == 300);
    RANK_REQUIRE(sent(world.all_to_all(whole, whole.clone())) == 300);
    RANK_REQUIRE(sent(world.broadcast(whole, 1)) == (rank == 0 ? 0 : 400));
    RANK_REQUIRE(sent(world.reduce(whole, 1)) == (rank == 1 ? 0 : 400));
    RANK_REQUIRE(sent(rank < 2 ? world.send(part, rank + 2) : world.recv(part, rank - 2)) == (rank < 2 ? 100 : 0));
    RANK_REQUIRE(sent(dist::Mesh(world, {.tensor = 2}).data().all_reduce(whole)) == 400);
    RANK_REQUIRE(world.all_gather_bytes("x") == std::vector<std::string>(4, "x"));
  };
  test::on_ranks(4, body);
  dist::World simulated = detail::simulated_world(1, 4);
  REQUIRE(simulated.device() == Device::meta());
  body(simulated);
}

TEST_CASE("a group of one launches nothing for work in place") {
  const ProcessGroup alone;
  const Tensor values = tensor({1.0, 2.0});
  const Tensor other = zeros_like(values);
  {
    LaunchNames launches;
    alone.all_reduce(values, ReduceOp::avg);
    alone.broadcast(values, 0);
    alone.reduce(values, 0);
    alone.all_gather(values, values);
    alone.subgroup({0}).barrier();
    REQUIRE(launches.names.empty());
  }
  alone.reduce_scatter(other, values);
  test::require_close(other, {1, 2}, exact);
  REQUIRE(alone.all_gather_bytes("x") == std::vector<std::string>{"x"});
}

TEST_CASE("the lower layers reach a group through its core interface", "[ranks]") {
  test::on_ranks(2, [](ProcessGroup& group) {
    const auto core = detail::as_core_group(group);
    const Tensor values = values_on(group, {1.0 + core->rank(), 5.0 - core->rank()});
    core->all_reduce(detail::array_of(values.narrow(0, 0, 1)), detail::Group::Combine::sum);
    core->all_reduce(detail::array_of(values.narrow(0, 1, 1)), detail::Group::Combine::max);
    expect_close(values, {3, 5}, exact);
  });
}

}  // namespace collectives_test
