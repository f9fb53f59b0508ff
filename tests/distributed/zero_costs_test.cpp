// What the sharding engine holds and sends, and how it cuts tensors.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "autograd/engine/tensor_impl.h"
#include "core/array/storage.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "distributed/collectives/group_access.h"
#include "nn/models/vit.h"
#include "optim/weight_average.h"
#include "tests/distributed/zero_support.h"

namespace zero_costs_test {

using namespace tessera;
using namespace test::zero;
using detail::text;

namespace {

constexpr double vit_parameters = 11'022'730;
constexpr double block_parameters = 1'774'464;

/// Looks, at every launch, for the top-level modules whose large weights are in memory.
class GatheredUnits final : public detail::LaunchObserver {
 public:
  explicit GatheredUnits(const nn::ModuleBase& vit) : weights_{vit.get_parameter("patch_embed.proj.weight")} {
    for (int block = 0; block < 6; ++block)
      weights_.push_back(vit.get_parameter(text("blocks.{}.mlp.fc1.weight", block)));
  }

  void on_launch(const detail::Launch& work) override {
    const auto is_whole = [](const Tensor& weight) { return detail::impl_of(weight).value.storage()->is_resident(); };
    most = std::max<int64_t>(most, std::count_if(weights_.begin(), weights_.end(), is_whole));
    proceed(work);
  }

  int64_t most = 0;

 private:
  std::vector<Tensor> weights_;
};

struct Costs {
  double state_bytes = 0;
  double sent_bytes = 0;           ///< In one step.
  double unsynced_sent_bytes = 0;  ///< In one pass under no_sync.
  double building_peak = 0;
  double loading_rise = 0;
  int64_t gathered_units = 0;
};

Costs measure_vit_small(const dist::World& world, const dist::ParallelOptions& options, DType dtype,
                        bool recomputes = false) {
  const Device device = world.device();
  const int64_t before = memory_stats(device).allocated_bytes;
  const auto bytes = [&](int64_t MemoryStats::* which) {
    return static_cast<double>(memory_stats(device).*which - before);
  };
  reset_peak_memory_stats(device);
  Costs costs;

  nn::models::ViT vit({.image_size = 224, .patch_size = 16, .width = 384, .num_heads = 6});
  vit.to(dtype, {.master_weights = true});
  for (const auto& [name, block] : vit.get_submodule("blocks").named_children()) block->set_recompute(recomputes);
  GatheredUnits gathered(vit);
  dist::Parallel parallel = dist::parallelize(vit, dist::Mesh(world), options);
  costs.building_peak = bytes(&MemoryStats::peak_allocated_bytes);
  optim::AdamW optimizer(vit.parameters());
  const auto pass = [&] { vit(ones({1, 3, 224, 224}, {.dtype = dtype, .device = device})).mean().backward(); };
  const auto sent_by = [&](const std::function<void()>& work) {
    const int64_t earlier = world.sent_bytes();
    work();
    return static_cast<double>(world.sent_bytes() - earlier);
  };
  costs.sent_bytes = sent_by([&] {
    pass();
    optimizer.step({.clip_norm = 1});
  });
  costs.state_bytes = bytes(&MemoryStats::allocated_bytes);
  costs.unsynced_sent_bytes = sent_by([&] { parallel.no_sync(pass); });

  const StateDict state = vit.state_dict();
  reset_peak_memory_stats(device);
  const double loaded_from = bytes(&MemoryStats::allocated_bytes);
  vit.load_state_dict(state);
  costs.loading_rise = bytes(&MemoryStats::peak_allocated_bytes) - loaded_from;
  costs.gathered_units = gathered.most;
  return costs;
}

void expect_near(double measured, double theory, double margin, const std::string& what) {
  test::expect(std::abs(measured - theory) <= margin * theory,
               text("{} is {}, and {} in theory", what, measured, theory));
}

/// The formulas of the ZeRO paper, with f32 gradients, for ring collectives.
void expect_theory(const Costs& costs, int ranks, const dist::ParallelOptions& options, DType dtype) {
  const std::string name = text("{}, {} on {} ranks: ", describe(options), dtype, ranks);
  const int stage = options.zero_stage;
  const double shards = stage == 0 ? 1 : options.zero_group > 0 ? options.zero_group : ranks;
  const double weight = dtype == DType::f32 ? 4 : 2;
  const double optimizer = dtype == DType::f32 ? 8 : 12;
  const double state = weight / (stage >= 3 ? shards : 1) + 4 / (stage >= 2 ? shards : 1) + optimizer / shards;
  expect_near(costs.state_bytes, state * vit_parameters, 0.1, name + "the state");

  const double gather = weight * (1 - 1 / shards);
  const double scatter = 4 * (1 - 1 / shards);
  const double among_copies = 2 * 4 / shards * (1 - shards / ranks);
  const double per_pass = (stage >= 2 ? scatter : 0) + (stage == 3 ? 2 * gather : 0);
  const double per_step = scatter + among_copies + (stage == 3 ? 2 : 1) * gather;
  expect_near(costs.sent_bytes, per_step * vit_parameters, 0.01, name + "what a step sends");
  expect_near(costs.unsynced_sent_bytes, per_pass * vit_parameters, 0.01, name + "what a pass under no_sync sends");
  if (stage < 3) return;

  test::expect(costs.gathered_units == (options.overlap_param_gather ? 2 : 1),
               text("{}{} units are whole at once", name, costs.gathered_units));
  const double shards_before_a_step = (state - 8 / shards) * vit_parameters;
  RANK_REQUIRE(costs.building_peak <= shards_before_a_step + weight * block_parameters);
  RANK_REQUIRE(costs.loading_rise <= weight * block_parameters);
}

/// A random shape, slice and owned range.
detail::Placement random_placement(std::mt19937& random) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % static_cast<uint64_t>(limit)); };
  std::vector<int64_t> sizes(below(5));
  std::generate(sizes.begin(), sizes.end(), [&] { return 1 + below(5); });
  detail::Placement placement{.global_shape = Shape(sizes.begin(), sizes.end())};
  if (!sizes.empty() && below(2) == 0) {
    detail::Slice& slice = placement.slice.emplace();
    slice.dim = static_cast<int>(below(std::ssize(sizes)));
    for (int64_t start = below(2); start < sizes[slice.dim]; start += slice.ranges.back().length + below(2)) {
      slice.ranges.push_back({start, 1 + below(sizes[slice.dim] - start)});
      slice.size += slice.ranges.back().length;
    }
    std::shuffle(slice.ranges.begin(), slice.ranges.end(), random);
    slice.size += below(3);
  }
  const int64_t elements = placement.local_shape().numel();
  placement.owned_begin = below(elements + 1);
  placement.owned_end = placement.owned_begin + below(elements - placement.owned_begin + 1);
  return placement;
}

/// The row-major index in the whole tensor of a local element; -1 for padding.
int64_t global_index(const detail::Placement& placement, int64_t local) {
  const Shape shape = placement.local_shape();
  int64_t index = 0;
  int64_t stride = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    int64_t coordinate = local % shape[dim];
    local /= shape[dim];
    if (placement.slice && placement.slice->dim == dim) {
      std::vector<int64_t> sources;
      for (const auto& [start, length] : placement.slice->ranges) {
        for (int64_t offset = 0; offset < length; ++offset) sources.push_back(start + offset);
      }
      if (coordinate >= std::ssize(sources)) return -1;
      coordinate = sources[coordinate];
    }
    index += coordinate * stride;
    stride *= placement.global_shape[dim];
  }
  return index;
}

}  // namespace

TEST_CASE("zero: vit-small holds and sends what theory says, on simulated ranks") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (int stage = 0; stage <= 3; ++stage) {
      for (const auto& [rank, ranks, zero_group] : {std::tuple{0, 4, 0}, {7, 8, 0}, {5, 8, 4}}) {
        const dist::ParallelOptions options{
            .zero_stage = stage, .zero_group = zero_group, .overlap_param_gather = rank != 7};
        const Costs costs = measure_vit_small(detail::simulated_world(rank, ranks), options, dtype, rank == 5);
        REQUIRE_NOTHROW(expect_theory(costs, ranks, options, dtype));
      }
    }
  }
}

TEST_CASE("zero: vit-small holds and sends what theory says, on 4 real ranks", "[ranks][device][.slow]") {
  for (int stage = 0; stage <= 3; ++stage) {
    std::optional<Costs> first;
    test::on_ranks(4, [&](dist::World& world) {
      const Costs costs = measure_vit_small(world, {.zero_stage = stage}, DType::f32);
      expect_theory(costs, 4, {.zero_stage = stage}, DType::f32);
      if (world.rank() == 0) first = costs;
    });
    if (!first) continue;
    WARN(text("stage {}: holds {:.0f} bytes, sends {:.0f} a step, and peaks at {:.0f} while building", stage,
              first->state_bytes, first->sent_bytes, first->building_peak));
  }
}

TEST_CASE("zero: a step reads nothing on the host, so it runs on the meta device") {
  for (const dist::ParallelOptions& options : layouts()) {
    INFO(describe(options));
    const auto net = make_net(DType::f16);
    dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(detail::simulated_world(1, 4)), options);
    optim::AdamW optimizer(net->parameters());
    optim::WeightAverage average(*net);
    optim::LayerScaler scaler(*net, {.automatic = true, .loss = optim::GradScalerOptions()});
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      parallel.no_sync([&] { scaler.backward(net->loss(0)(1)); });
      scaler.backward(net->loss(1)(1));
      const Tensor norm = scaler.step(optimizer, {.clip_norm = 1}).grad_norm;
      scaler.update();
      average.update();
      REQUIRE_ERROR(norm.item<double>(), "meta");
    }
  }
}

TEST_CASE("zero: reductions start during backward only when they may overlap it", "[ranks][device]") {
  test::on_ranks(2, [](dist::World& world) {
    for (const bool overlaps : {false, true}) {
      const auto net = make_net();
      const dist::Parallel parallel = dist::parallelize(
          *net, dist::Mesh(world), {.zero_stage = 1, .bucket_size = 100, .overlap_grad_reduce = overlaps});
      int64_t at_first_block = 0;
      net->blocks[0].register_backward_pre_hook([&](nn::ModuleBase&) { at_first_block = world.sent_bytes(); });
      const int64_t before = world.sent_bytes();
      net->loss(0)(world.rank()).backward();
      RANK_REQUIRE((at_first_block > before) == overlaps);
      RANK_REQUIRE(world.sent_bytes() > at_first_block);
    }
  });
}

TEST_CASE("zero: pieces hold each owned element once, at its place in the whole") {
  std::mt19937 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    const detail::Placement placement = random_placement(random);
    INFO(text("trial {}: [{}, {}) of {}", trial, placement.owned_begin, placement.owned_end, placement.local_shape()));
    std::vector<int64_t> expected;
    for (int64_t local = placement.owned_begin; local < placement.owned_end; ++local)
      expected.push_back(global_index(placement, local));

    const Tensor whole = arange(placement.global_shape.numel()).view(placement.global_shape);
    const Tensor owned = full({std::ssize(expected) + 2}, -1).slice(0, 2);
    int64_t covered = 0;
    for (const detail::Piece& piece : detail::pieces_of(placement, detail::array_of(owned))) {
      detail::wrap(piece.values).copy_(detail::wrap(detail::box_of(detail::array_of(whole), piece)));
      covered += piece.values.numel();
    }
    REQUIRE(owned.to_vector<int64_t>() == expected);
    REQUIRE(covered == std::ssize(expected) - std::count(expected.begin(), expected.end(), -1));
  }
}

}  // namespace zero_costs_test
