// Expert parallelism in a user's model and training loop, against one rank that holds every expert.

#include <limits>

#include "autograd/grad.h"
#include "core/memory.h"
#include "distributed/collectives/group_access.h"
#include "nn/mixture_of_experts.h"
#include "optim/muon.h"
#include "tests/distributed/zero_support.h"

namespace expert_parallel_test {

using namespace tessera;
using test::zero::noise;
using test::zero::PerRank;
using test::zero::require_as_one_rank;
using test::zero::Run;

namespace {

constexpr int64_t width = 5;

struct Block : nn::Module {
  explicit Block(int64_t experts) : mixture(add<nn::MixtureOfExperts>("mixture", width, 7, experts)) {}

  nn::Linear& before = add<nn::Linear>("before", width, width);
  nn::MixtureOfExperts& mixture;

  Tensor forward(const Tensor& x) override { return x + mixture(tanh(before(x))); }
};

/// Its first mixture lies outside every list, and has two experts on each of two ranks or one on each of four.
struct Net : nn::Module {
  Net() {
    blocks.append(8);
    blocks.append(4);
  }

  nn::MixtureOfExperts& first = add<nn::MixtureOfExperts>("first", width, 3, 4);
  nn::ModuleList<Block>& blocks = add<nn::ModuleList<Block>>("blocks");

  Tensor forward(const Tensor& x) override { return blocks[1](blocks[0](x + first(x))); }

  /// Positive, and another number of them on each rank. Rank 2 has none.
  Tensor tokens(int batch, int rank) const {
    const int64_t count = std::vector{3, 6, 0, 1}.at(rank);
    return noise({count, width}, 100 * batch + rank, first.router_weight.options()).abs();
  }
  PerRank loss(int batch) {
    return [this, batch](int rank) { return square((*this)(tokens(batch, rank))).sum(); };
  }
};

std::shared_ptr<Net> make_net() {
  manual_seed(5);
  auto net = std::make_shared<Net>();
  net->to(DType::f64);
  return net;
}

Net& spread(Run& run, const std::shared_ptr<Net>& net, int expert_ranks) {
  run.mesh_options().expert = expert_ranks;
  return run.spread(net);
}

void train(Run& run, Net& net, optim::Optimizer& optimizer) {
  for (int batch = 0; batch < 2; ++batch) {
    optimizer.zero_grad();
    run.backward(net.loss(batch));
    if (batch == 1) run.note_gradients();
    run.note_step(optimizer.step({.clip_norm = 0.5}));
  }
  run.note_weights();
}

std::vector<dist::ParallelOptions> each_stage() {
  std::vector<dist::ParallelOptions> all;
  for (int stage = 0; stage <= 3; ++stage)
    all.push_back({.zero_stage = stage, .bucket_size = 100, .whole_tensor_size = 0});
  return all;
}

}  // namespace

TEST_CASE("experts: every ZeRO stage, group and offload matches one rank, though a rank has no token",
          "[ranks][heavy]") {
  const int expert_ranks = GENERATE(2, 4);
  require_as_one_rank([&](Run& run) {
    Net& net = spread(run, make_net(), expert_ranks);
    run.note_weights();
    optim::AdamW optimizer(net.parameters(), {.lr = 1e-2});
    train(run, net, optimizer);
  });
}

TEST_CASE("experts: ranks whose experts get no token recompute, and their experts still decay", "[ranks][heavy]") {
  const auto script = [](Run& run) {
    const std::shared_ptr<Net> net = make_net();
    {
      // Every token picks the first two experts.
      const NoGradGuard no_grad;
      net->first.router_weight.narrow(0, 0, 2).add_(1);
      net->first.router_weight.narrow(0, 2, 2).fill_(-1);
    }
    net->first.set_recompute(!run.is_baseline());
    net->blocks[0].set_recompute(!run.is_baseline());
    net->blocks[1].mixture.experts.set_recompute(!run.is_baseline());
    // Only the experts' own module can be a unit, since the modules inside it are never called.
    run.options().units = {"first.experts.*", "blocks.0", "blocks.1.mixture.experts"};
    optim::AdamW optimizer(spread(run, net, 2).parameters(), {.lr = 1e-2, .weight_decay = 0.5});
    train(run, *net, optimizer);
    if (run.is_baseline()) RANK_REQUIRE(net->first.experts.weights(3).up.grad().abs().sum().item<double>() == 0);
  };
  require_as_one_rank(script, test::zero::f64_bounds, each_stage());
}

TEST_CASE("experts: gradients accumulate at the right scale, with and without no_sync", "[ranks][heavy]") {
  const int expert_ranks = GENERATE(2, 4);
  const auto script = [&](Run& run) {
    Net& net = spread(run, make_net(), expert_ranks);
    optim::SGD optimizer(net.parameters(), {.lr = 0.1});
    run.backward(net.loss(0));
    run.no_sync([&] { run.backward(net.loss(1)); });
    run.backward(net.loss(2));
    net.first.experts.weights(1).up.set_grad({});
    run.backward(net.loss(3));
    run.note_gradients();
    run.note_step(optimizer.step({.clip_norm = 0.5}));
    run.note_weights();
  };
  require_as_one_rank(script, test::zero::f64_bounds, each_stage());
}

TEST_CASE("experts: a rank whose experts are frozen still serves those that train", "[ranks][heavy]") {
  const auto script = [](Run& run) {
    const std::shared_ptr<Net> net = make_net();
    net->requires_grad_(false);
    net->first.experts.get_submodule("3").requires_grad_();
    net->blocks[0].mixture.experts.get_submodule("0").requires_grad_();
    net->blocks[0].before.requires_grad_();
    optim::AdamW optimizer(spread(run, net, 2).parameters(), {.lr = 1e-2});
    train(run, *net, optimizer);
  };
  require_as_one_rank(script, test::zero::f64_bounds, each_stage());
}

TEST_CASE("experts: Muon and a gradient penalty match one rank", "[ranks][heavy]") {
  const auto script = [](Run& run) {
    Net& net = spread(run, make_net(), 2);
    std::vector<Tensor> matrices = net.parameters();
    std::erase_if(matrices, [](const Tensor& parameter) { return parameter.dim() != 2; });
    optim::Muon optimizer(matrices, {.ns_dtype = DType::f64});
    run.backward([&](int rank) {
      const Tensor x = net.tokens(0, rank).requires_grad_();
      const Tensor loss = square(net(x)).sum();
      return loss + square(grad({loss}, {x}, {.create_graph = true})[0]).sum();
    });
    run.note_gradients();
    run.note_step(optimizer.step({.clip_norm = 0.5}));
    run.note_weights();
  };
  require_as_one_rank(script, test::zero::f64_bounds, {{}, {.zero_stage = 3, .whole_tensor_size = 0}});
}

TEST_CASE("experts: an overflow in one expert makes every rank skip the step", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const std::shared_ptr<Net> net = make_net();
    const dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group, {.expert = 2}));
    optim::SGD optimizer(net->parameters(), {.lr = 0.1});
    optim::GradScaler scaler;
    const Tensor watched = net->first.experts.weights(0).down;
    const Tensor before = parallel.full_parameter(watched);
    const HookHandle overflow = net->first.experts.weights(3).up.register_hook(
        [](const Tensor& gradient) { return gradient + std::numeric_limits<double>::infinity(); });
    for (const bool overflows : {true, false}) {
      optimizer.zero_grad();
      scaler.backward(net->loss(0)(group.rank()));
      RANK_REQUIRE(scaler.step(optimizer).skipped.item<bool>() == overflows);
      scaler.update();
      RANK_REQUIRE(equal(parallel.full_parameter(watched), before) == overflows);
      overflow.remove();
    }
  });
}

TEST_CASE("experts: a rank's measured state falls in proportion to the expert ranks", "[ranks]") {
  test::on_ranks(4, [](dist::World& world) {
    constexpr int64_t experts = 8;
    constexpr int64_t hidden = 16;
    constexpr int64_t inner = 128;
    for (const auto& [expert_ranks, stage] : {std::pair{1, 0}, {2, 0}, {4, 0}, {2, 1}, {2, 2}, {2, 3}}) {
      const int64_t before = memory_stats(world.device()).allocated_bytes;
      nn::MixtureOfExperts layer(hidden, inner, experts);
      const dist::Parallel parallel = dist::parallelize(layer, dist::Mesh(world, {.expert = expert_ranks}),
                                                        {.zero_stage = stage, .whole_tensor_size = 0});
      optim::AdamW optimizer(layer.parameters());
      layer(noise({4, hidden}, world.rank(), {.device = world.device()})).sum().backward();
      optimizer.step();
      const auto held = static_cast<double>(memory_stats(world.device()).allocated_bytes - before);

      // ZeRO's bytes for each parameter, among an expert's replicas.
      const double replicas = 4.0 / expert_ranks;
      const double bytes = std::vector{16.0, 8 + 8 / replicas, 4 + 12 / replicas, 16 / replicas}.at(stage);
      const double expected = bytes * 3 * experts * hidden * inner / expert_ranks;
      test::expect_close(tensor({held}), {expected}, {.rtol = 0.1}, std::to_string(10 * expert_ranks + stage));
    }
  });
}

TEST_CASE("experts: a mesh's expert groups are consecutive gradient peers", "[ranks]") {
  test::on_ranks(8, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.tensor = 2, .expert = 2});
    RANK_REQUIRE(mesh.data().size() == 4 && mesh.expert().size() == 2);
    RANK_REQUIRE(mesh.expert().global_rank(0) == std::vector{0, 1, 0, 1, 4, 5, 4, 5}[group.rank()]);
    RANK_REQUIRE(mesh.expert().global_rank(1) == mesh.expert().global_rank(0) + 2);
    RANK_REQUIRE(dist::Mesh(group, {.context = 2, .expert = 8}).expert().rank() == group.rank());
  });
}

TEST_CASE("experts: layouts that cannot work are refused with the numbers") {
  const dist::World world = detail::simulated_world(0, 12);
  REQUIRE_INPUT_ERROR(dist::Mesh(world, {.tensor = 2, .expert = 4}), "expert is 4", "the 6 ranks", "tensor 2");
  REQUIRE_INPUT_ERROR(dist::Mesh(world, {.expert = 0}), "expert is 0");
  const auto parallelize = [&](nn::ModuleBase& model, int expert_ranks) {
    return dist::parallelize(model, dist::Mesh(world, {.expert = expert_ranks}));
  };
  nn::Linear dense(2, 2);
  REQUIRE_INPUT_ERROR(parallelize(dense, 2), "Linear has no mixture-of-experts layer", "2 expert ranks");
  Net net;
  REQUIRE_INPUT_ERROR(parallelize(net, 3), "'first.experts' has 4 experts", "3 expert ranks", "use 1, 2 or 4");
  const HookHandle hook = net.first.experts.register_around_hook(
      [](const std::vector<Tensor>& inputs, const TensorFunction& forward) { return forward(inputs); });
  REQUIRE_INPUT_ERROR(parallelize(net, 2), "'first.experts'", "around-hook");
  hook.remove();

  const dist::Parallel parallel = parallelize(net, 2);
  REQUIRE_ERROR(net.first.experts.weights(2).up * 2, "first.experts.2.up_proj.weight", "other ranks hold");
  const Tensor rows = empty({3, width}, {.device = Device::meta()});
  REQUIRE_ERROR(net.first.experts(rows, tensor({1, 1, 1, 1})), "Experts", "4 i64 counts that add up");
}

}  // namespace expert_parallel_test
