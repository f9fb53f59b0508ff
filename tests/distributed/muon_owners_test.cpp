// Muon in a parallel model, where one rank runs the iteration for each matrix.

#include "autograd/graph.h"
#include "core/dispatch/work_counter.h"
#include "core/memory.h"
#include "core/ops/collective.h"
#include "core/settings.h"
#include "distributed/planner.h"
#include "nn/convolution.h"
#include "optim/muon.h"
#include "tests/distributed/pipeline_support.h"
#include "tests/support/graphs.h"

namespace muon_owners_test {

using namespace tessera;
using data::Batch;
using test::AwkwardModel;

namespace {

struct Case {
  dist::MeshOptions mesh;
  dist::ParallelOptions options{};

  int ranks() const { return mesh.data * mesh.tensor * mesh.pipeline; }
  std::string name() const { return test::describe(mesh, options.zero_stage, options.pipeline.schedule); }
};

/// A small bucket size also makes for many rounds.
std::vector<Case> cases(int64_t bucket_size) {
  std::vector<Case> all = {{{4, 1, 1}},
                           {{3, 1, 1}, {.zero_stage = 1}},
                           {{4, 1, 1}, {.zero_stage = 2, .zero_group = 2}},
                           {{4, 1, 1}, {.zero_stage = 3}},
                           {{2, 1, 1}, {.zero_stage = 1, .offload = true}},
                           {{1, 1, 1}, {.zero_stage = 3, .offload = true}},
                           {{2, 2, 1}},
                           {{1, 1, 2}, {.pipeline = {.schedule = dist::PipelineSchedule::zbv}}},
                           {{2, 1, 2}},
                           {{2, 2, 2}, {.zero_stage = 3}}};
  for (Case& each : all) {
    each.options.plan = AwkwardModel::plan();
    each.options.bucket_size = bucket_size;
    each.options.whole_tensor_size = 16;
  }
  return all;
}

std::vector<Tensor> matrices_of(const nn::ModuleBase& model) {
  std::vector<Tensor> matrices = model.parameters();
  std::erase_if(matrices, [](const Tensor& parameter) { return parameter.dim() < 2; });
  return matrices;
}

/// Blocks whose two matrices are `width` by twice that.
struct Blocks : nn::Segmented {
  Blocks(int64_t width, int64_t depth) {
    auto& blocks = add<nn::ModuleList<nn::FeedForward>>("blocks");
    for (int64_t index = 0; index < depth; ++index) {
      add_segment({"blocks." + std::to_string(index)},
                  [&block = blocks.append(width, 2 * width)](const Tensor& x) { return x + block(x); });
    }
  }
};

Tensor mean_square(const Tensor& output, const Batch& /*batch*/) { return square(output).mean(); }

Batch rows(int64_t width, const dist::Mesh& mesh, uint64_t seed = 0) {
  Generator generator(seed);
  return test::share_of(Batch{.tensors = {randn({12, width}, {}, generator)}, .global_size = 12}, mesh)
      .to(mesh.all().device());
}

class CollectiveCount final : public detail::LaunchObserver {
 public:
  void on_launch(const detail::Launch& work) override {
    if (work.op.is<detail::op::Collective>()) ++count;
    proceed(work);
  }

  int count = 0;
};

}  // namespace

TEST_CASE("Muon's owners give one rank's weights and state, with tied and unused matrices", "[ranks]") {
  const bool is_varied = GENERATE(false, true);
  for (const Case& each : cases(is_varied ? 100 : 1000)) {
    INFO(each.name());
    test::on_ranks(each.ranks(), [&](dist::World& world) {
      const dist::Mesh mesh(world, each.mesh);
      const auto make = [&] {
        manual_seed(5);
        auto model = std::make_unique<AwkwardModel>();
        model->to(DType::f64);
        model->to(world.device());
        return model;
      };
      const auto reference = make();
      const auto model = make();
      dist::Parallel parallel = dist::parallelize(*model, mesh, each.options);
      const optim::MuonOptions rule{
          .lr = 0.05, .nesterov = !is_varied, .ns_steps = 2, .ns_dtype = DType::f64, .normalize_weights = is_varied};
      optim::Muon reference_optimizer(matrices_of(*reference), rule);
      optim::Muon optimizer(matrices_of(*model), rule);
      for (int64_t step = 0; step < 2; ++step) {
        const Batch batch = AwkwardModel::batch(step, 8, world.device());
        reference->zero_grad();
        model->zero_grad();
        parallel.forward_backward(test::share_of(batch, mesh), AwkwardModel::loss, {.loss_terms = AwkwardModel::terms});
        const SamplePositionGuard position(batch.position());
        AwkwardModel::loss((*reference)(batch[0]), batch).backward();
        reference_optimizer.step({.clip_norm = 0.1});
        optimizer.step({.clip_norm = 0.1});
      }
      for (const auto& [name, expected] : reference->named_parameters())
        test::expect_match(parallel.full_parameter(model->get_parameter(name)), expected, 1e-10, name);
      const StateDict state = optimizer.state_dict();
      RANK_REQUIRE(state.size() == reference_optimizer.state_dict().size());
      for (const auto& [name, expected] : reference_optimizer.state_dict())
        test::expect_match(state.at(name), expected, 1e-10, name);
    });
  }
}

TEST_CASE("Muon's owners handle filters, several groups and a matrix outside the model", "[ranks]") {
  test::on_ranks(3, [](dist::World& world) {
    const auto weights_after = [&](bool is_parallel) {
      manual_seed(2);
      nn::Sequential net;
      net.append<nn::Conv2d>(2, 5, 3);
      net.append<nn::Conv2d>(5, 7, 1);
      net.to(DType::f64);
      net.to(world.device());
      const Tensor loose = randn({3, 4}, {.dtype = DType::f64}).to(world.device()).requires_grad_();
      const Tensor x = randn({2, 2, 4, 4}, {.dtype = DType::f64}).to(world.device());
      std::optional<dist::Parallel> parallel;
      if (is_parallel) parallel = dist::parallelize(net, dist::Mesh(world), {.zero_stage = 2});
      const std::vector<Tensor> filters = matrices_of(net);
      optim::Muon optimizer({optim::ParamGroup{{loose, filters[0]}}, optim::ParamGroup{{filters[1]}, 0.3}},
                            {.lr = 0.1, .ns_dtype = DType::f64});
      (square(net(x)).mean() + square(loose).mean()).backward();
      optimizer.step();
      return cat({loose.detach().flatten(), filters[0].detach().flatten(), filters[1].detach().flatten()});
    };
    const Tensor expected = weights_after(false);
    test::expect_match(weights_after(true), expected, 1e-10);
  });
}

TEST_CASE("Muon's FLOPs are shared evenly among the ranks, and their total is one rank's", "[ranks]") {
  constexpr int64_t width = 8;
  constexpr int64_t depth = 12;
  // Five steps of three products, for two matrices in each block.
  constexpr double total = 2.0 * depth * 5 * 2 * width * width * (2 * width + width + 2 * width);
  for (const Case& each : cases(1 << 20)) {
    INFO(each.name());
    test::on_ranks(each.ranks(), [&](dist::World& world) {
      const dist::Mesh mesh(world, each.mesh);
      Blocks model(width, depth);
      dist::Parallel parallel = dist::parallelize(model, mesh, each.options);
      optim::Muon optimizer(matrices_of(model));
      parallel.forward_backward(rows(width, mesh), mean_square);
      const detail::WorkCounter counter;
      optimizer.step();
      RANK_REQUIRE(counter.total().flops == total / each.ranks());
    });
  }
}

TEST_CASE("Muon balances matrices of unequal costs, also across parameter groups", "[ranks]") {
  test::on_ranks(2, [](dist::World& world) {
    const auto flops_for = [&](const std::vector<int64_t>& sides, bool in_one_group) {
      nn::ModuleList<nn::Linear> model;
      for (const int64_t side : sides) model.append(side, side);
      const dist::Parallel parallel = dist::parallelize(model, dist::Mesh(world));
      const std::vector<Tensor> matrices = matrices_of(model);
      optim::Muon optimizer(in_one_group ? matrices : std::vector{matrices[0]}, {.ns_steps = 1});
      if (!in_one_group) optimizer.add_param_group({{matrices[1]}});
      const detail::WorkCounter counter;
      optimizer.step();
      return counter.total().flops;
    };
    // 6 cubed is the sum of the other cubes.
    RANK_REQUIRE(flops_for({3, 4, 6, 5}, true) == 6 * 216);
    RANK_REQUIRE(flops_for({4, 4}, false) == 6 * 64);
  });
}

TEST_CASE("Muon's memory does not grow with the model, nor its collectives with the matrices in a round") {
  const int stage = GENERATE(0, 3);
  test::on_ranks(2, [&](dist::World& world) {
    set_num_threads(1);
    const dist::Mesh mesh(world);
    const auto costs_of = [&](int64_t depth, int64_t bucket_size) {
      Blocks model(16, depth);
      dist::Parallel parallel =
          dist::parallelize(model, mesh, {.zero_stage = stage, .bucket_size = bucket_size, .whole_tensor_size = 32});
      optim::Muon optimizer(matrices_of(model), {.ns_dtype = DType::f32});
      parallel.forward_backward(rows(16, mesh), mean_square);
      optimizer.step();
      parallel.forward_backward(rows(16, mesh), mean_square);
      const int64_t before = memory_stats(world.device()).allocated_bytes;
      reset_peak_memory_stats(world.device());
      const CollectiveCount collectives;
      optimizer.step();
      return std::pair(memory_stats(world.device()).peak_allocated_bytes - before, collectives.count);
    };
    RANK_REQUIRE(costs_of(16, 512).first == costs_of(4, 512).first);
    RANK_REQUIRE(costs_of(16, 1 << 20).second == costs_of(2, 1 << 20).second);
  });
}

TEST_CASE("Muon's replayed steps equal its eager ones in a parallel model", "[ranks]") {
  const Case each =
      GENERATE(Case{{2, 1, 1}, {.bucket_size = 100}},
               Case{{4, 1, 1}, {.zero_stage = 3, .zero_group = 2, .bucket_size = 100, .whole_tensor_size = 0}});
  test::on_ranks(each.ranks(), [&](dist::World& world) {
    const dist::Mesh mesh(world, each.mesh);
    const auto weight_after = [&](bool graphs) {
      manual_seed(1);
      Blocks model(8, 3);
      dist::Parallel parallel = dist::parallelize(model, mesh, each.options);
      optim::Muon optimizer(matrices_of(model), {.lr = 0.02, .ns_steps = 2, .normalize_weights = true});
      const auto function = [&](const Batch& batch) {
        model.zero_grad();
        parallel.forward_backward(batch, mean_square);
        optimizer.step();
      };
      auto step = graph(function);
      for (uint64_t number = 0; number < 7; ++number) {
        const Batch batch = rows(8, mesh, number);
        graphs ? step(batch) : function(batch);
      }
      RANK_REQUIRE(!graphs || step.stats().replays >= 2);
      return parallel.full_parameter(model.get_parameter("blocks.0.fc1.weight"));
    };
    const Tensor eager = weight_after(false);
    const std::string problem = test::graph_mismatch(weight_after(true), eager, 1e-2);
    test::expect(problem.empty(), problem);
  });
}

TEST_CASE("The planner's memory and traffic under Muon are within 10% of measurement") {
  static constexpr int64_t width = 32;
  for (const Case& each : cases(4096)) {
    if (each.options.offload) continue;  // Host memory counts here only on a CPU.
    const dist::TrainingJob job{.make_model = [] { return std::make_shared<Blocks>(width, 12); },
                                .sample = {.tensors = {zeros({1, width})}},
                                .batch_size = 12,
                                .loss = mean_square,
                                .make_optimizer =
                                    [](const nn::ModuleBase& model) {
                                      return std::make_unique<optim::Muon>(matrices_of(model),
                                                                           optim::MuonOptions{.ns_dtype = DType::f32});
                                    },
                                .parallel = each.options};
    const int64_t share = job.batch_size / each.mesh.data;
    const dist::LayoutEstimate estimate =
        dist::estimate_layout(job, {each.mesh, each.options.zero_stage, each.options.pipeline.schedule, share});
    test::on_ranks(each.ranks(), [&](dist::World& world) {
      set_num_threads(1);
      const dist::Mesh mesh(world, each.mesh);
      const int64_t held_before = memory_stats(world.device()).allocated_bytes;
      const auto model = job.make_model();
      dist::Parallel parallel = dist::parallelize(*model, mesh, each.options);
      const auto optimizer = job.make_optimizer(*model);
      int64_t sent_before = 0;
      for (int step = 0; step < 2; ++step) {
        sent_before = world.sent_bytes();
        reset_peak_memory_stats(world.device());
        optimizer->zero_grad();
        parallel.forward_backward(rows(width, mesh), mean_square, {.micro_batch_size = share});
        optimizer->step();
      }
      const Tensor most =
          tensor({memory_stats(world.device()).peak_allocated_bytes - held_before, world.sent_bytes() - sent_before});
      world.all_reduce(most, dist::ReduceOp::max);
      test::expect_close(tensor({estimate.peak_bytes, estimate.sent_bytes}), most, {.rtol = 0.1}, each.name());
    });
  }
}

}  // namespace muon_owners_test
