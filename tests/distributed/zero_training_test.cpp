// Each option of the sharding engine, and each way of using gradients and optimizers, against one rank.

#include <chrono>
#include <random>
#include <thread>

#include "core/errors/fail.h"
#include "optim/custom_optimizer.h"
#include "optim/weight_average.h"
#include "tests/distributed/zero_support.h"

namespace zero_training_test {

using namespace tessera;
using namespace test::zero;
using test::zero::train;

namespace {

constexpr optim::SGDOptions sgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01};

void plain_training(Run& run) { spread_and_train(run, make_net()); }

/// Adagrad with a decaying rate.
class Adagrad : public optim::CustomOptimizer {
 public:
  explicit Adagrad(const optim::ParamGroups& params) : CustomOptimizer(params, 0.05) {}

  std::vector<Shape> shapes_seen;

 private:
  void update(optim::ParameterUpdate& parameter) override {
    shapes_seen.push_back(parameter.weight.shape());
    const Tensor steps = parameter.scalar_state("steps").add_(1);
    const Tensor squares = parameter.state("squares").add_(square(parameter.grad));
    parameter.weight = parameter.weight - parameter.lr / steps * parameter.grad / (sqrt(squares) + 1e-3);
  }
};

/// Holds each rank up at random, before every block's forward and backward.
void delay_blocks(Net& net, int rank) {
  const auto pause = [random = std::make_shared<std::minstd_rand>(rank + 1)] {
    std::this_thread::sleep_for(std::chrono::microseconds((*random)() % 400));
  };
  for (Block& block : net.blocks) {
    block.up.register_forward_pre_hook([pause](nn::ModuleBase&, std::vector<Tensor>&) { pause(); });
    block.up.register_backward_pre_hook([pause](nn::ModuleBase&) { pause(); });
  }
}

}  // namespace

TEST_CASE("zero: every stage trains as one rank does", "[ranks][device]") {
  std::vector<dist::ParallelOptions> all = layouts();
  for (int stage = 1; stage <= 3; ++stage) {
    all.push_back({.zero_stage = stage});
    all.push_back({.zero_stage = stage, .zero_group = 1, .whole_tensor_size = 0});
    all.push_back({.zero_stage = stage, .zero_group = 2, .whole_tensor_size = 5, .offload = true});
  }
  all.push_back({.zero_stage = 3, .whole_tensor_size = 0, .units = {"blocks.*.up", "blocks.1", "blocks.2"}});
  require_as_one_rank(plain_training, f64_bounds, all);
}

TEST_CASE("zero: one rank and three ranks run every stage", "[ranks][device]") {
  for (const int ranks : {1, 3}) {
    const Notes expected = on_one_rank(ranks, plain_training);
    test::on_ranks(ranks, [&](dist::ProcessGroup& group) {
      for (dist::ParallelOptions options : layouts()) {
        options.zero_group = 0;
        expect_same(on_group(group, options, plain_training), expected, f64_bounds, describe(options));
      }
    });
  }
}

TEST_CASE("zero: neither overlap changes a bit, however ranks are delayed", "[ranks][device]") {
  const Script delayed = [](Run& run) {
    const auto net = make_net(DType::f32);
    delay_blocks(*net, run.rank());
    spread_and_train(run, net);
  };
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    for (int stage = 0; stage <= 3; ++stage) {
      Notes without;
      for (const int switches : {0, 1, 2, 3}) {
        const dist::ParallelOptions options{.zero_stage = stage,
                                            .bucket_size = 100,
                                            .overlap_grad_reduce = switches % 2 == 1,
                                            .overlap_param_gather = switches >= 2,
                                            .whole_tensor_size = 5};
        const Notes notes = on_group(group, options, delayed);
        if (switches == 0) without = notes;
        expect_same(notes, without, exact, describe(options));
      }
    }
  });
}

TEST_CASE("zero: each accumulated gradient is divided once", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    optim::SGD optimizer(net.parameters(), sgd);
    int batch = 0;
    // q: a pass under no_sync; b: a plain pass; z: zero_grad; p: clear one gradient; g: read the gradients; s: step.
    for (const char action : std::string("qqbgsz"
                                         "bbgbsz"
                                         "qqsz"
                                         "bqgqbs"
                                         "bgs"
                                         "zqzbgs"
                                         "bzqgsz"
                                         "qpbpqgs"
                                         "qzgs")) {
      if (action == 'q') run.no_sync([&] { run.backward(net.loss(batch++)); });
      if (action == 'b') run.backward(net.loss(batch++));
      if (action == 'z') optimizer.zero_grad();
      if (action == 'p') net.blocks[1].up.weight.set_grad({});
      if (action == 'g') run.note_gradients();
      if (action == 's') run.note_step(optimizer.step({.clip_norm = 1}));
    }
    run.note_weights();
  });
}

TEST_CASE("zero: groups have their own settings, norms and clipping", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    optim::AdamW optimizer({{.params = net.head.parameters(), .lr = 0.03},
                            {.params = net.blocks.parameters(), .weight_decay = 0.3},
                            {.params = {net.gain, net.mix, net.nothing}}},
                           {.lr = 0.01});
    train(run, net, optimizer, 0, 2, {.clip_norm = 0.05, .clip_per_group = true});
    train(run, net, optimizer, 2, 4, {.clip_norm = 0.05});
    for (const Note& note : run.notes()) RANK_REQUIRE(note.name != "group norm" || note.value.item<double>() > 0.05);
  });
}

TEST_CASE("zero: two optimizers may share a model", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    optim::AdamW first(net.blocks.parameters(), {.lr = 0.01});
    optim::SGD second(net.head.parameters(), sgd);
    for (int batch = 0; batch < 3; ++batch) {
      first.zero_grad();
      if (batch != 1) second.zero_grad();
      run.backward(net.loss(batch));
      run.note_step(first.step({.clip_norm = 0.5}));
      second.step();
    }
    run.note_gradients();
    run.note_weights();
  });
}

TEST_CASE("zero: gradients can be unscaled and clipped in place, and added to afterwards", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    optim::SGD optimizer(net.parameters(), sgd);
    optim::GradScaler scaler({.init_scale = 256});
    run.no_sync([&] { run.backward(net.loss(0), &scaler); });
    run.note_gradients(256);
    scaler.unscale_(optimizer);
    run.note("norm", optim::clip_grad_norm_(net.parameters(), 0.1));
    run.note_gradients();
    run.backward(net.loss(1), &scaler);
    run.note("norm", optim::clip_grad_norm_(net.parameters(), 0.1));
    run.note_step(scaler.step(optimizer));
    run.note_weights();
  });
}

TEST_CASE("zero: each precision takes the update that one rank takes", "[ranks][device]") {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    INFO(detail::text("{}", dtype));
    const Script script = [dtype](Run& run) {
      Net& net = run.spread(make_net(dtype));
      optim::SGD optimizer(net.parameters(), sgd);
      train(run, net, optimizer, 0, 2, {});
      // The values that each rank computes with have followed the masters.
      run.note_each("loss", [&](int rank) { return net.loss(2)(rank).view({1}); });
    };
    require_as_one_rank(script, dtype == DType::f32 ? f32_bounds : half_bounds);
  }
}

TEST_CASE("zero: an overflow on one rank makes all skip, and lower the same scales", "[ranks][device]") {
  for (const bool by_layer : {false, true}) {
    INFO(by_layer);
    require_as_one_rank([by_layer](Run& run) {
      const auto made = make_net();
      Net& net = run.spread(made);
      optim::AdamW optimizer(net.parameters(), {.lr = 0.01});
      const optim::GradScalerOptions loss{.init_scale = 64, .policy = {.growth_interval = 2, .hysteresis = 1}};
      optim::GradScaler plain(loss);
      optim::LayerScaler layered(net, {.scales = {{"blocks.0", 8}, {"blocks.2", 512}, {"head", 4}}, .loss = loss});
      optim::GradScaler& scaler = by_layer ? layered : plain;
      // One element of one gradient, which a single rank owns, overflows on another rank.
      const Tensor poison = zeros({13, 5}, net.mix.options());
      poison[12][4].fill_(HUGE_VAL);
      for (int batch = 0; batch < 4; ++batch) {
        const bool overflows = batch == 1;
        HookHandle hook;
        if (overflows && (run.is_baseline() || run.rank() == 3))
          hook = net.blocks[2].up.weight.register_hook([&](const Tensor& grad) { return grad + poison; });
        optimizer.zero_grad();
        run.backward(net.loss(batch), &scaler);
        hook.remove();
        const optim::StepResult result = scaler.step(optimizer);
        RANK_REQUIRE(result.skipped.item<bool>() == overflows);
        scaler.update();
        for (const auto& [name, value] : scaler.state_dict())
          run.note_each(name, [&value = value](int) { return value.view({1}); });
      }
      RANK_REQUIRE(!by_layer || layered.layer_scales().at("blocks.2").item<double>() == 256);
      RANK_REQUIRE(optimizer.state_dict().at("state.1.step").item<int64_t>() == 3);
      run.note_weights();
    });
  }
}

TEST_CASE("zero: a user's optimizer and a weight average work at every stage", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    Adagrad optimizer(net.parameters());
    optim::WeightAverage average(net, {.decay = 0.6});
    for (int batch = 0; batch < 3; ++batch) {
      optimizer.zero_grad();
      run.backward(net.loss(batch));
      optimizer.step({.clip_norm = 0.5});
      average.update();
      average.swap();
      run.note_each("averaged loss", [&](int rank) { return net.loss(9)(rank).view({1}); });
      average.swap();
    }
    RANK_REQUIRE(run.options().zero_stage > 0 || optimizer.shapes_seen[1] == Shape{5, 5});
    run.note_weights();
    run.note_state(optimizer.state_dict());
    optim::WeightAverage loaded(net);
    loaded.load_state_dict(average.state_dict());
    run.note_state(loaded.state_dict());
  });
}

TEST_CASE("zero: saved state is whole, and resumes at any other stage", "[ranks][device]") {
  for (const DType dtype : {DType::f64, DType::bf16}) {
    const Script script = [dtype](Run& run) {
      const auto with_frozen_block = [&](uint64_t seed) {
        manual_seed(seed);
        const auto net = std::make_shared<Net>();
        net->to(dtype, {.master_weights = true});
        net->blocks[1].requires_grad_(false);
        return net;
      };
      Net& net = run.spread(with_frozen_block(1));
      optim::AdamW optimizer(net.parameters(), {.lr = 0.01});
      train(run, net, optimizer, 0, 2);
      // The gradients are still set.
      const StateDict weights = net.state_dict();
      const StateDict moments = optimizer.state_dict();
      run.note_state(weights);
      run.note_state(moments);

      run.options().zero_stage = (run.options().zero_stage + 1) % 4;
      Net& fresh = run.spread(with_frozen_block(2));
      optim::AdamW resumed(fresh.parameters(), {.lr = 1});
      fresh.load_state_dict(weights);
      resumed.load_state_dict(moments);
      for (const auto& [name, value] : fresh.state_dict()) RANK_REQUIRE(equal(value, weights.at(name)));
      for (const auto& [name, value] : resumed.state_dict()) RANK_REQUIRE(equal(value, moments.at(name)));
      train(run, fresh, resumed, 2, 3);
    };
    require_as_one_rank(script, dtype == DType::f64 ? f64_bounds : half_bounds);
  }
}

TEST_CASE("zero: full_parameter, full_master and full_grad return whole copies", "[ranks][device]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const auto reference = make_net(DType::bf16);
    reference->to(group.device());
    reference->loss(0)(0).backward();
    const StateDict masters = reference->state_dict();
    for (const dist::ParallelOptions& options : layouts()) {
      const auto net = make_net(DType::bf16);
      const dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group), options);
      RANK_REQUIRE(!parallel.full_grad(net->mix).defined());
      net->loss(0)(0).backward();
      for (const auto& [name, parameter] : net->named_parameters()) {
        parallel.full_master(parameter).zero_();
        parallel.full_grad(parameter).zero_();
        const Tensor value = parallel.full_parameter(parameter);
        RANK_REQUIRE(value.dtype() == DType::bf16 && equal(value, reference->get_parameter(name)));
        RANK_REQUIRE(equal(parallel.full_master(parameter), masters.at(name)));
        test::expect_close(parallel.full_grad(parameter), reference->get_parameter(name).grad(), {}, name);
      }
    }
  });
}

TEST_CASE("zero: subgroups train different models, and engines share a backward pass", "[ranks][device]") {
  const Notes expected = on_one_rank(2, plain_training);
  test::on_ranks(4, [&](dist::ProcessGroup& world) {
    const bool is_odd = world.rank() % 2 == 1;
    const dist::ProcessGroup pair = world.subgroup(is_odd ? std::vector{3, 1} : std::vector{0, 2});
    const dist::ParallelOptions options{.zero_stage = is_odd ? 3 : 1, .whole_tensor_size = 0};
    expect_same(on_group(pair, options, plain_training), expected, f64_bounds, describe(options));
  });

  require_as_one_rank([](Run& run) {
    // One optimizer updates on one device.
    const dist::ParallelOptions sharded{.zero_stage = 3, .whole_tensor_size = 0, .offload = run.options().offload};
    Run inner = run.is_baseline() ? Run(run.ranks()) : Run(run.group(), sharded);
    Net& other = inner.spread(make_net());
    Net& net = run.spread(make_net());
    net.body = [&](Net& self, const Tensor& x) { return self.run_blocks(other(self.run_blocks(x, {0, 1})), {2, 3}); };
    optim::SGD optimizer({{.params = net.parameters()}, {.params = other.parameters()}}, sgd);
    train(run, net, optimizer, 0, 2);
    run.note_state(other.state_dict());
    run.note_state(optimizer.state_dict());
  });
}

}  // namespace zero_training_test
