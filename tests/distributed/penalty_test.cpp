// Gradient penalties on several ranks, against one rank in eager mode.

#include "autograd/grad.h"
#include "autograd/graph.h"
#include "distributed/vocabulary_loss.h"
#include "tests/distributed/zero_support.h"

namespace penalty_test {

using namespace tessera;
using namespace tessera::test::zero;

namespace {

Tensor slope_of(const Tensor& y, const Tensor& x) { return grad({y.sum()}, {x}, {.create_graph = true})[0]; }

Tensor samples_for(const Net& net, int batch, int rank) { return noise({3, 5}, 100 * batch + rank, net.mix.options()); }

Tensor penalized_loss(Net& net, const Tensor& samples) {
  const Tensor x = samples.detach().requires_grad_();
  return square(net(samples)).mean() + square(slope_of(net(x), x).norm(1) - 1).mean();
}

using Loss = std::function<Tensor(Net&, const Tensor& samples)>;

void train_with(Run& run, const std::shared_ptr<Net>& made, const Loss& loss, optim::GradScaler* scaler = nullptr) {
  Net& net = run.spread(made);
  optim::SGD optimizer(net.parameters(), {.lr = 0.02, .momentum = 0.9});
  for (int batch = 0; batch < 2; ++batch) {
    optimizer.zero_grad();
    const auto loss_of = [&](int rank) {
      net.rank = rank;
      return loss(net, samples_for(net, batch, rank));
    };
    run.no_sync([&] { run.backward(loss_of, scaler); });
    run.backward(loss_of, scaler);
    run.note_gradients(scaler != nullptr ? scaler->loss_scale().item<double>() : 1);
    run.note_step(scaler != nullptr ? scaler->step(optimizer) : optimizer.step());
    if (scaler != nullptr) scaler->update();
  }
  run.note_weights();
}

std::shared_ptr<Net> make_branching_net() {
  std::shared_ptr<Net> net = make_net();
  net->body = [](Net& self, const Tensor& x) { return self.run_blocks(x, {0, 1 + self.rank % 3}); };
  return net;
}

std::vector<dist::ParallelOptions> each_stage() {
  std::vector<dist::ParallelOptions> stages;
  for (const int stage : {0, 1, 2, 3}) stages.push_back({.zero_stage = stage, .whole_tensor_size = 0});
  return stages;
}

}  // namespace

TEST_CASE("penalty: every ZeRO stage matches one rank, with or without recomputation", "[ranks][heavy]") {
  const bool recomputes = GENERATE(false, true);
  require_as_one_rank([&](Run& run) {
    const auto net = make_net();
    for (Block& block : net->blocks) block.set_recompute(recomputes);
    train_with(run, net, penalized_loss);
  });
}

TEST_CASE("penalty: ranks may take different branches", "[ranks][heavy]") {
  const Loss in_one_call = [](Net& net, const Tensor& samples) {
    const Tensor x = samples.detach().requires_grad_();
    const Tensor y = net(x);
    return square(y).mean() + square(slope_of(y, x)).mean();
  };
  require_as_one_rank([&](Run& run) { train_with(run, make_branching_net(), in_one_call); }, f64_bounds, each_stage());
}

TEST_CASE("penalty: at stage 3, ranks that gather different units again fail rather than mix their weights") {
  const auto calls_twice = [](dist::World& world) {
    on_group(world, each_stage().back(), [](Run& run) { train_with(run, make_branching_net(), penalized_loss); });
  };
  REQUIRE_ERROR(dist::run(2, calls_twice, {.device = DeviceType::cpu}), "all_reduce");
}

TEST_CASE("penalty: grad may be called inside forward, or for the weights", "[ranks][heavy]") {
  require_as_one_rank(
      [](Run& run) {
        const auto net = make_net();
        net->body = [](Net& self, const Tensor& x) {
          return self.run_blocks(slope_of(self.run_blocks(x, {0, 1}), x), {2, 3});
        };
        train_with(run, net, [](Net& model, const Tensor& samples) {
          return square(slope_of(square(model(samples)).mean(), model.blocks[1].up.weight)).sum();
        });
      },
      f64_bounds, each_stage());
}

TEST_CASE("penalty: f16 autocast with a scaler matches one rank", "[ranks][heavy]") {
  require_as_one_rank(
      [](Run& run) {
        optim::GradScaler scaler({.init_scale = 256});
        const auto in_f16 = [](Net& net, const Tensor& samples) {
          const AutocastGuard autocast(DType::f16);
          return penalized_loss(net, samples);
        };
        train_with(run, make_net(DType::f32), in_f16, &scaler);
      },
      half_bounds, each_stage());
}

TEST_CASE("penalty: a graph of the step matches one eager rank at every stage", "[ranks][heavy]") {
  require_as_one_rank(
      [](Run& run) {
        Net& net = run.spread(make_net());
        optim::SGD optimizer(net.parameters(), {.lr = 0.02});
        auto step = graph([&](const Tensor& samples) {
          optimizer.zero_grad();
          penalized_loss(net, samples).backward();
          optimizer.step();
        });
        for (int batch = 0; batch < 7; ++batch) {
          if (!run.is_baseline()) {
            step(samples_for(net, batch, run.rank()));
            continue;
          }
          optimizer.zero_grad();
          for (int rank = 0; rank < run.ranks(); ++rank)
            (penalized_loss(net, samples_for(net, batch, rank)) / run.ranks()).backward();
          optimizer.step();
        }
        RANK_REQUIRE(run.is_baseline() || step.stats().replays >= 3);
        run.note_weights();
      },
      f64_bounds, each_stage());
}

TEST_CASE("penalty: grad reduces nothing, and backward keeps no history in a bucket", "[ranks]") {
  const int stage = GENERATE(0, 1, 2);
  test::on_ranks(2, [&](dist::World& world) {
    const auto net = make_net();
    const dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(world), {.zero_stage = stage});
    const Tensor loss = (*net)(samples_for(*net, 0, world.rank())).sum();
    const int64_t sent_before = world.sent_bytes();
    test::expect_close(grad({loss}, {net->head.bias}, {.retain_graph = true})[0], std::vector(5, 3 * 1.5));
    RANK_REQUIRE(world.sent_bytes() == sent_before);
    RANK_REQUIRE_ERROR(loss.backward({}, {}, /*create_graph=*/true), "distributed across ranks", "grad()");
    RANK_REQUIRE(!parallel.full_grad(net->head.bias).defined());
  });
}

TEST_CASE("penalty: a split vocabulary's loss has the second derivatives of cross_entropy", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const Tensor whole = noise({3, 6}, 1, {.dtype = DType::f64, .device = group.device()}).requires_grad_();
    const Tensor direction = noise({3, 6}, 2, whole.options());
    const Tensor labels = tensor({4, -100, 1}, {.device = group.device()});
    const auto own = [&](const Tensor& x) { return x.narrow(1, 3 * group.rank(), 3); };
    const auto curvature = [](const Tensor& loss, const Tensor& x, const Tensor& along) {
      return grad({slope_of(square(loss), x)}, {x}, {.grad_outputs = {along}})[0];
    };
    const Tensor part = own(whole);
    test::expect_close(curvature(dist::vocabulary_cross_entropy(part, labels, 6, group, {.label_smoothing = 0.1}), part,
                                 own(direction)),
                       own(curvature(cross_entropy(whole, labels, {.label_smoothing = 0.1}), whole, direction)),
                       {.atol = 1e-12});
  });
}

}  // namespace penalty_test
