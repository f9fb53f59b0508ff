#include "distributed/parallel/mesh_axes.h"

#include "autograd/custom.h"
#include "autograd/graph.h"
#include "autograd/ops.h"
#include "autograd/recompute.h"
#include "distributed/collectives/group_access.h"
#include "distributed/parallel/layout.h"
#include "distributed/tensor_parallel/exchange.h"
#include "tests/support/test.h"

namespace mesh_axes_test {

using namespace tessera;
using detail::Axis;
using detail::Distribution;

namespace {

/// Rank = (stage * 3 + data rank) * 2 + tensor rank.
constexpr dist::MeshOptions sizes{.data = 3, .tensor = 2, .pipeline = 4};
constexpr int ranks = 24;

dist::Mesh mesh_of(int rank) { return dist::Mesh(detail::simulated_world(rank, ranks), sizes); }

std::vector<int> world_ranks(const dist::ProcessGroup& group) {
  std::vector<int> all(group.size());
  for (int rank = 0; rank < group.size(); ++rank) all[rank] = group.global_rank(rank);
  return all;
}

std::vector<int> primary_owners(const detail::TensorLayout& layout, int shard_count) {
  std::vector<int> owners;
  for (int rank = 0; rank < ranks; ++rank) {
    if (detail::placement_of({8}, layout, mesh_of(rank), shard_count, nullptr).is_primary) owners.push_back(rank);
  }
  return owners;
}

Tensor shard_of_rank(int rank) { return detail::with_sharding(ones({2, 4}), {.tensor_rank = rank}); }

int rank_of_shard(const Tensor& tensor) { return detail::sharding_of(tensor).tensor_rank.value_or(-1); }

}  // namespace

TEST_CASE("mesh axes: groups and sizes follow from the axes' roles") {
  const dist::Mesh mesh = mesh_of(15);
  const detail::MeshGroups& groups = detail::groups_of(mesh);
  CHECK(world_ranks(groups.samples) == std::vector{13, 15, 17});
  CHECK(world_ranks(groups.gradient_peers) == std::vector{13, 15, 17});
  CHECK(groups.first_with_same_samples() == 2);
  CHECK(detail::stride_of(sizes, Axis::pipeline) == 6);
  CHECK(detail::span_of(sizes, &detail::AxisRoles::holds_gradient_peers) == 6);
  CHECK(detail::span_of(sizes, &detail::AxisRoles::splits_layers) == 24);
  CHECK(detail::groups_of(dist::Mesh()).gradient_peers.size() == 1);
  // The product of these sizes is 2^64, which must not wrap around to a match.
  REQUIRE_INPUT_ERROR(dist::Mesh(mesh.all(), {1 << 22, 1 << 21, 1 << 21}), "does not fit 24 ranks");
}

TEST_CASE("mesh axes: a parameter's distribution gives its reductions and its primary owners") {
  detail::TensorLayout layout{.chunks = {1}, .stages = {1}};
  CHECK(detail::summed_axes(layout).empty());
  CHECK(primary_owners(layout, 1) == std::vector{6});
  CHECK(primary_owners(layout, 3) == std::vector{6, 8, 10});

  layout.along[Axis::tensor] = Distribution::sharded;
  CHECK(detail::summed_axes(layout).empty());
  CHECK(primary_owners(layout, 1) == std::vector{6, 7});

  layout.along[Axis::tensor] = layout.along[Axis::pipeline] = Distribution::partial;
  layout.stages = {1, 3};
  CHECK(detail::summed_axes(layout) == std::vector{Axis::tensor, Axis::pipeline});
  CHECK(detail::holders_along(Axis::pipeline, layout, mesh_of(0)) == std::vector{1, 3});
  CHECK(primary_owners(layout, 1) == std::vector{6});
}

TEST_CASE("activation sharding passes through operations, views, edits and detach") {
  const Tensor shard = shard_of_rank(1);
  CHECK(rank_of_shard(ones({2, 4}) + shard) == 1);
  CHECK(rank_of_shard(shard.t()) == 1);
  CHECK(rank_of_shard(shard.t().detach()) == 1);

  const Tensor base = ones({2, 4});
  const Tensor earlier_view = base.t();
  CHECK(rank_of_shard(earlier_view) == -1);
  base.view({8}).add_(shard.view({8}));
  CHECK(rank_of_shard(base) == 1);
  CHECK(rank_of_shard(earlier_view) == 1);
  CHECK(rank_of_shard(earlier_view.requires_grad_()) == 1);
}

TEST_CASE("activation sharding reaches a custom operation's result and its saved tensors") {
  const Tensor shard = shard_of_rank(1);
  const Tensor whole = ones({2, 4}).requires_grad_();
  std::vector<int> seen;
  const auto forward = [&](FunctionContext& context) {
    context.save_for_backward({shard, whole});
    return whole * shard;
  };
  const auto backward = [&](FunctionContext& context, const Tensor& grad) {
    for (const Tensor& saved : context.saved_tensors()) seen.push_back(rank_of_shard(saved));
    return std::vector{grad};
  };
  const Tensor result = custom_op("scale", {whole}, forward, backward);
  CHECK(rank_of_shard(result) == 1);
  result.sum().backward();
  CHECK(seen == std::vector{1, -1});
}

TEST_CASE("activation sharding reaches a recomputation and a recorded step") {
  std::vector<int> seen;
  const auto function = [&](const Tensor& x) {
    seen.push_back(rank_of_shard(x));
    return x * x;
  };
  recompute(function, shard_of_rank(1).requires_grad_()).sum().backward();
  CHECK(seen == std::vector{1, 1});

  auto step = graph(function);
  for (int call = 0; call < 4; ++call) step(shard_of_rank(0));
  REQUIRE(step.stats().replays > 0);
  CHECK(seen.back() == 0);
  // Another shard is another step, and so the function runs again.
  step(shard_of_rank(1));
  CHECK(seen.back() == 1);
}

}  // namespace mesh_axes_test
