// Whole training runs with the step in a graph, against the same runs without.

#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/memory.h"
#include "data/loader.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/convolution.h"
#include "nn/linear.h"
#include "nn/models/vit.h"
#include "nn/normalization.h"
#include "optim/adam.h"
#include "optim/custom_optimizer.h"
#include "optim/grad_scaler.h"
#include "optim/muon.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "optim/weight_average.h"
#include "tests/support/graphs.h"

namespace graph_training_test {

using namespace tessera;

namespace {

constexpr int steps = 12;

struct Net : nn::Module {
  nn::Conv2d& conv = add<nn::Conv2d>("conv", 3, 8, 3, {.padding = 1});
  nn::BatchNorm& norm = add<nn::BatchNorm>("norm", 8);
  nn::Linear& hidden = add<nn::Linear>("hidden", 32, 16);
  nn::Dropout& drop = add<nn::Dropout>("drop", 0.25);
  nn::Linear& head = add<nn::Linear>("head", 16, 5);

  Tensor forward(const Tensor& x) override {
    return head(drop(gelu(hidden(max_pool2d(relu(norm(conv(x))), 2).flatten(1)))));
  }
};

using Step = std::function<Tensor(const Tensor&, const Tensor&)>;

/// A script runs twice. `wrap` makes a graph of a step in one run and leaves it in the other, and the notes must agree.
class Run {
 public:
  explicit Run(bool graphs) : graphs_(graphs) {
    manual_seed(5);
    net.emplace().to(test::device());
  }

  Step wrap(Step step) {
    if (!graphs_) return step;
    const auto graphed = graphed_.emplace_back(std::make_shared<Graph<Tensor(const Tensor&, const Tensor&)>>(step));
    return [graphed](const Tensor& x, const Tensor& y) { return (*graphed)(x, y); };
  }

  void take(const Step& step, int count = steps, int64_t batch = 6, double factor = 1) {
    for (; count > 0; --count) {
      const TensorOptions here{.device = test::device()};
      const Tensor x = randn({batch, 3, 4, 4}, here, data_) * factor;
      note(step(x, randint(0, 5, {batch}, here, data_)));
    }
  }

  Tensor loss(const Tensor& x, const Tensor& y) { return cross_entropy((*net)(x), y); }

  Step training(optim::Optimizer& optimizer) {
    return wrap([this, &optimizer](const Tensor& x, const Tensor& y) {
      optimizer.zero_grad();
      Tensor mean = loss(x, y);
      mean.backward();
      optimizer.step({.clip_norm = 1});
      return mean;
    });
  }

  void note(const Tensor& value) { notes_.push_back(value.detach().clone()); }
  void note(const StateDict& state) {
    for (const auto& [name, value] : state) note(value);
  }

  const std::vector<Tensor>& notes() const { return notes_; }
  int64_t replays() const {
    int64_t total = 0;
    for (const auto& graphed : graphed_) total += graphed->stats().replays;
    return total;
  }

  std::optional<Net> net;

 private:
  bool graphs_;
  Generator data_{9};
  std::vector<Tensor> notes_;
  std::vector<std::shared_ptr<Graph<Tensor(const Tensor&, const Tensor&)>>> graphed_;
};

void require_as_eager(int64_t least_replays, const std::function<void(Run&)>& script) {
  const auto notes_of = [&](bool graphs) {
    Run run(graphs);
    script(run);
    run.note(run.net->state_dict());
    if (graphs) CHECK(run.replays() >= least_replays);
    return run.notes();
  };
  const std::vector<Tensor> expected = notes_of(false);
  const std::vector<Tensor> actual = notes_of(true);
  REQUIRE(actual.size() == expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    INFO("note " << index);
    REQUIRE_AS_EAGER(actual[index], expected[index], 0.1);
  }
}

struct SignDescent : optim::CustomOptimizer {
  explicit SignDescent(const optim::ParamGroups& params) : CustomOptimizer(params, 0.01) {}

  void update(optim::ParameterUpdate& parameter) override {
    const Tensor mean = parameter.state("mean");
    mean.copy_(lerp(mean, parameter.grad, 0.5));
    parameter.weight.sub_(tanh(mean) * parameter.lr);
  }
};

struct Cost {
  int64_t launches;
  int64_t arena_bytes;
};

Cost cost_of_vit(int64_t batch, int64_t depth) {
  nn::models::ViT model({.image_size = 16, .patch_size = 4, .width = 32, .depth = depth, .num_heads = 2});
  model.to(Device::meta());
  optim::AdamW optimizer(model.parameters());
  auto step = graph([&](const Tensor& x) {
    optimizer.zero_grad();
    model(x).sum().backward();
    optimizer.step();
  });
  while (step.stats().replays == 0) step(empty({batch, 3, 16, 16}, {.device = Device::meta()}));
  return {step.stats().launches, step.stats().arena_bytes};
}

}  // namespace

TEST_CASE("graph: every optimizer trains as it does eagerly, with dropout and BatchNorm", "[device][math]") {
  const int kind = GENERATE(0, 1, 2, 3);
  require_as_eager(steps - 4, [&](Run& run) {
    const std::vector<Tensor> all = run.net->parameters();
    std::unique_ptr<optim::Optimizer> optimizer;
    if (kind == 0) optimizer = std::make_unique<optim::SGD>(all, optim::SGDOptions{.lr = 0.05, .momentum = 0.9});
    if (kind == 1) optimizer = std::make_unique<optim::AdamW>(all, optim::AdamOptions{.eps = 1e-3});
    if (kind == 2) optimizer = std::make_unique<SignDescent>(all);
    if (kind == 3) {
      optimizer = std::make_unique<optim::Muon>(std::vector{run.net->conv.weight, run.net->hidden.weight});
      for (const Tensor& parameter : all) parameter.requires_grad_(parameter.dim() > 1 && parameter.size(0) > 5);
    }
    run.take(run.training(*optimizer));
    run.note(optimizer->state_dict());
    run.note(run.net->hidden.weight.grad());
  });
}

TEST_CASE("graph: a schedule advances inside the step or outside, and so does a weight average", "[device]") {
  const int place = GENERATE(0, 1, 2);
  require_as_eager(steps - 4, [&](Run& run) {
    optim::SGD optimizer(run.net->parameters(), {.lr = 0.1});
    optim::LRScheduler scheduler(optimizer, optim::step_schedule(5, 0.5));
    optim::WeightAverage average(*run.net, {.decay = 0.5});
    const Step step = run.wrap([&](const Tensor& x, const Tensor& y) {
      Tensor loss = run.loss(x, y);
      loss.backward();
      if (place == 0) scheduler.step();
      optimizer.step();
      if (place == 1) scheduler.step();
      average.update();
      optimizer.zero_grad();
      return loss;
    });
    for (int count = 0; count < steps; ++count) {
      run.take(step, 1);
      if (place == 2) scheduler.step();
    }
    CHECK(optimizer.lr() == 0.025);
    run.note(average.state_dict());
  });
}

TEST_CASE("graph: both scalers skip, back off and grow in replays", "[device]") {
  const int kind = GENERATE(0, 1, 2);
  const bool has_masters = GENERATE(false, true);
  const bool updates_inside = GENERATE(false, true);
  require_as_eager(2 * steps - 9, [&](Run& run) {
    if (has_masters) run.net->to(DType::f16, {.master_weights = true});
    run.net->norm.eval();
    optim::SGD optimizer(run.net->parameters(), {.lr = 0.05});
    const optim::GradScalerOptions loss{.init_scale = 64, .policy = {.growth_interval = 3}};
    std::unique_ptr<optim::GradScaler> scaler = std::make_unique<optim::GradScaler>(loss);
    if (kind > 0) {
      scaler = std::make_unique<optim::LayerScaler>(
          *run.net, optim::LayerScalerOptions{.scales = {{"hidden", 8}}, .automatic = kind == 2, .loss = loss});
    }
    const auto update = [&] {
      Tensor skipped = scaler->step(optimizer).skipped;
      scaler->update();
      optimizer.zero_grad();
      return skipped;
    };
    const Step pass = run.wrap([&](const Tensor& x, const Tensor& y) {
      const AutocastGuard autocast(DType::f16);
      scaler->backward(run.loss(x, y));
      return updates_inside ? update() : scaler->loss_scale();
    });
    for (int count = 0; count < steps; ++count) {
      run.take(pass, 1);
      run.take(pass, 1, 6, count == 8 ? HUGE_VAL : 1);
      if (!updates_inside) run.note(update());
      CHECK(run.notes().back().item<bool>() == (count == 8));
      run.note(scaler->state_dict());
    }
  });
}

TEST_CASE("graph: micro-batches and recomputation work inside the step", "[device]") {
  require_as_eager(steps - 4, [](Run& run) {
    run.net->set_recompute(true);
    optim::SGD optimizer(run.net->parameters(), {.lr = 0.05});
    const Step step = run.wrap([&](const Tensor& x, const Tensor& y) {
      optimizer.zero_grad();
      for (int64_t first = 0; first < 6; first += 2) {
        (run.loss(x.slice(0, first, first + 2), y.slice(0, first, first + 2)) / 3).backward();
      }
      return optimizer.step({.clip_norm = 1}).grad_norm;
    });
    run.take(step);
  });
}

TEST_CASE("graph: whatever changes the model or the optimizer between steps is taken up", "[device]") {
  require_as_eager(40, [](Run& run) {
    Net& net = *run.net;
    optim::AdamW optimizer({net.conv.weight, net.hidden.weight}, {.eps = 1e-3});
    const Step step = run.training(optimizer);
    const Step score = run.wrap([&](const Tensor& x, const Tensor& y) {
      const NoGradGuard no_grad;
      const AutocastGuard autocast(DType::bf16);
      return run.loss(x, y);
    });
    const StateDict start = net.state_dict();
    const Tensor keeps_old_memory = net.hidden.weight.detach();
    HookHandle hook;
    for (const auto& change : std::vector<std::function<void()>>{
             [] {},
             [&] { run.take(step, 1, 4); },
             [&] { net.drop.eval(); },
             [&] { optimizer.add_param_group({.params = {net.head.weight}}); },
             [&] { optimizer.set_weight_decay(0.5); },
             [&] { optimizer.set_lr(0.01); },
             [&] { optimizer.load_state_dict(optimizer.state_dict()); },
             [&] { net.load_state_dict(start); },
             [&] { net.conv.requires_grad_(false); },
             [&] { hook = net.head.register_forward_hook([](auto&, const auto&, auto& out) { out[0] = out[0] * 2; }); },
             [&] { hook.remove(); },
             [&] { net.norm.running_mean = net.norm.running_mean + 1; },
             [&] { net.to(DType::f64), net.to(DType::f32); },
             [&] { net.eval(); },
         }) {
      change();
      run.take(step, 5);
      run.take(score, 3);
    }
  });
}

TEST_CASE("graph: any part of a step may be a graph, beside eager parts and other graphs", "[device]") {
  const unsigned graphed = GENERATE(1, 2, 4, 3, 6, 7);
  const bool scales = GENERATE(false, true);
  CAPTURE(graphed, scales);
  require_as_eager(steps, [&](Run& run) {
    optim::SGD optimizer(run.net->parameters(), {.lr = 0.05});
    optim::GradScaler scaler({.init_scale = 64, .policy = {.growth_interval = 3}, .enabled = scales});
    const auto part = [&](unsigned bit, const Step& step) { return (graphed & bit) != 0 ? run.wrap(step) : step; };
    const Step pass = part(1, [&](const Tensor& x, const Tensor& y) {
      Tensor loss = run.loss(x, y);
      scaler.backward(loss);
      return loss;
    });
    const Step teacher = part(2, [&](const Tensor& x, const Tensor& /*y*/) {
      const NoGradGuard no_grad;
      return run.net->conv(x);
    });
    const Step update = part(4, [&](const Tensor& /*x*/, const Tensor& /*y*/) {
      Tensor norm = scaler.step(optimizer, {.clip_norm = 1}).grad_norm;
      scaler.update();
      return norm;
    });
    for (int count = 0; count < 2 * steps; ++count) {
      optimizer.zero_grad();
      run.take(pass, 1, 4 + count % 2);
      run.take(teacher, 1);
      run.take(pass, 1);
      run.take(update, 1);
    }
  });
}

TEST_CASE("graph: two optimizers may share a scaler, and one's stale gradients keep their scale", "[device]") {
  require_as_eager(steps, [](Run& run) {
    optim::SGD first(run.net->conv.parameters(), {.lr = 0.05});
    optim::SGD second(run.net->head.parameters(), {.lr = 0.05});
    optim::GradScaler scaler({.init_scale = 4, .policy = {.growth_interval = 2}});
    const Step step = run.wrap([&](const Tensor& x, const Tensor& y) {
      for (optim::Optimizer* optimizer : {&first, &second}) {
        for (nn::ModuleBase* unused : std::array<nn::ModuleBase*, 2>{&run.net->norm, &run.net->hidden})
          unused->requires_grad_(false);
        run.net->conv.requires_grad_(optimizer == &first);
        run.net->head.requires_grad_(optimizer == &second);
        optimizer->zero_grad();
        scaler.backward(run.loss(x, y));
        scaler.step(*optimizer);
      }
      scaler.update();
      return scaler.loss_scale();
    });
    for (int count = 0; count < 2 * steps; ++count) run.take(step, 1, 4 + count % 2);
    scaler.unscale_(second);
    run.note(run.net->head.weight.grad());
  });
}

TEST_CASE("graph: a scheduler may be replaced between steps", "[device]") {
  require_as_eager(steps, [](Run& run) {
    optim::SGD optimizer(run.net->parameters(), {.lr = 0.1});
    std::vector<optim::LRScheduler> schedulers;
    const Step step = run.wrap([&](const Tensor& x, const Tensor& y) {
      optimizer.zero_grad();
      run.loss(x, y).backward();
      optimizer.step();
      schedulers.back().step();
      return x;
    });
    for (int round = 0; round < 3; ++round) {
      schedulers = std::vector{optim::LRScheduler(optimizer, optim::linear_schedule(20))};
      run.take(step, 8);
      CHECK(schedulers.back().current_step() == 8);
    }
  });
}

TEST_CASE("graph: an edit of 16-bit weights between replays reaches their masters", "[device]") {
  require_as_eager(steps - 4, [](Run& run) {
    run.net->to(DType::bf16, {.master_weights = true});
    optim::SGD optimizer(run.net->parameters(), {.lr = 0.01});
    const Step step = run.training(optimizer);
    const AutocastGuard autocast(DType::bf16);
    run.take(step, 7);
    run.net->head.bias.detach().fill_(0.5);
    run.take(step, 7);
  });
}

TEST_CASE("graph: a rate, a conversion or a loader inside the step is refused") {
  Net net;
  optim::SGD optimizer(net.parameters());
  data::DataLoader loader(std::make_shared<data::TensorDataset>(std::vector{ones({4})}), {.batch_size = 2});
  REQUIRE_ERROR(graph([&] { optimizer.set_lr(0.1); })(), "set_lr", "LRScheduler::step");
  const optim::LRScheduler scheduler(optimizer, optim::constant_schedule());
  REQUIRE_ERROR(graph([&] { optimizer.lr(); })(), "lr", "as a tensor");
  REQUIRE_ERROR(graph([&] { scheduler.current_step(); })(), "current_step");
  REQUIRE_ERROR(graph([&] { optimizer.set_weight_decay(0.1); })(), "set_weight_decay");
  REQUIRE_ERROR(graph([&] { net.to(DType::f64); })(), "Module::to");
  REQUIRE_ERROR(graph([&] { loader.next(); })(), "pass the batch as an argument");
}

TEST_CASE("graph: launches and memory grow in proportion to the batch and the depth") {
  const Cost base = cost_of_vit(16, 4);
  const Cost wide = cost_of_vit(160, 4);
  const Cost deep = cost_of_vit(16, 40);
  CHECK(wide.launches == base.launches);
  CHECK(wide.arena_bytes <= 10 * base.arena_bytes);
  CHECK(deep.launches <= 10 * base.launches);
  CHECK(deep.arena_bytes <= 10 * base.arena_bytes);
}

TEST_CASE("graph: 10,000 steps take no new memory from the device", "[device][heavy]") {
  nn::Linear layer(4, 3);
  layer.to(test::device());
  optim::AdamW optimizer(layer.parameters());
  auto step = graph([&](const Tensor& x) {
    optimizer.zero_grad();
    Tensor loss = square(dropout(layer(x), 0.5)).mean();
    loss.backward();
    optimizer.step();
    return loss;
  });
  const Tensor x = ones({5, 4}, {.device = test::device()});
  for (int count = 0; count < 100; ++count) step(x);
  const MemoryStats before = memory_stats(test::device());
  for (int count = 0; count < 10'000; ++count) step(x);
  const MemoryStats after = memory_stats(test::device());
  CHECK(step.stats().recordings == 3 + 7 + 9);
  CHECK(after.allocated_bytes == before.allocated_bytes);
  CHECK(after.device_allocations == before.device_allocations);
}

}  // namespace graph_training_test
