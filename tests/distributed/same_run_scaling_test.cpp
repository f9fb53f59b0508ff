// f16 overflows on the same steps on every layout.

#include "tests/distributed/same_run_support.h"

namespace same_run_scaling_test {

using namespace tessera;
using namespace tessera::test::same_run;
using data::Batch;

namespace {

struct History {
  std::vector<bool> skipped;
  Tensor weights;
};

/// The scale starts too high and grows after every clean step, so the run keeps meeting the edge of f16's range.
History train_in_f16(const dist::Mesh& mesh, int zero_stage, std::optional<int64_t> micro_batch_size, bool is_plain,
                     bool scales_layers) {
  const Device device = mesh.all().device();
  manual_seed(2);
  const auto net = make_net(device);
  net->to(DType::f32);
  dist::Parallel parallel = dist::parallelize(*net, mesh, {.zero_stage = zero_stage, .whole_tensor_size = 0});
  optim::SGD optimizer(net->parameters(), {.lr = 0.05});
  const optim::ScalePolicy policy{.growth_interval = 2, .hysteresis = 1};
  const optim::GradScalerOptions loss_scale{.init_scale = 0x1p23, .policy = policy};
  const auto scaler = scales_layers ? std::make_unique<optim::LayerScaler>(
                                          *net, optim::LayerScalerOptions{{{"0", 0x1p25}}, false, policy, loss_scale})
                                    : std::make_unique<optim::GradScaler>(loss_scale);
  std::vector<Tensor> set = samples(64);
  set[0] = set[0].to(DType::f32);
  data::DataLoader loader(data::TensorDataset(set), {.batch_size = 16, .shard = shard_of(mesh), .device = device});

  History history;
  for (int step = 0; step < 12; ++step) {
    const Batch batch = loader.next();
    optimizer.zero_grad();
    if (is_plain) {
      const AutocastGuard autocast(DType::f16);
      scaler->backward(class_loss((*net)(batch[0]), batch));
    } else {
      parallel.forward_backward(batch, class_loss, {micro_batch_size, DType::f16, scaler.get()});
    }
    history.skipped.push_back(scaler->step(optimizer).skipped.item<bool>());
    scaler->update();
  }
  history.weights = weights_of(*net);
  return history;
}

}  // namespace

TEST_CASE("fp16: every layout skips the steps that one rank skips", "[ranks][heavy]") {
  const bool scales_layers = GENERATE(false, true);
  const auto [axes, zero_stage, micro_batch_size, is_plain] =
      GENERATE(table<dist::MeshOptions, int, std::optional<int64_t>, bool>(
          {{{8, 1, 1}, 0, {}, false}, {{4, 1, 1}, 2, {}, true}, {{3, 1, 1}, 3, 2, false}, {{2, 1, 2}, 1, 2, false}}));
  test::on_ranks(ranks_of(axes), [&](dist::ProcessGroup& group) {
    const History expected = train_in_f16(dist::Mesh(group.subgroup({group.rank()})), 0, {}, true, scales_layers);
    const auto skips = std::ranges::count(expected.skipped, true);
    RANK_REQUIRE(skips > 2 && skips < 9);
    const History actual = train_in_f16(dist::Mesh(group, axes), zero_stage, micro_batch_size, is_plain, scales_layers);
    RANK_REQUIRE(actual.skipped == expected.skipped);
    test::expect_match(actual.weights, expected.weights, 1e-4);
  });
}

TEST_CASE("fp16: grad() and hooks see gradients at loss_scale() on any number of ranks", "[ranks]") {
  const bool is_plain = GENERATE(true, false);
  // The gradients that a program can read, divided by `scale`.
  const auto gradients = [&](const dist::Mesh& mesh, std::optional<double> scale) {
    const Device device = mesh.all().device();
    std::vector<Tensor> seen;
    const auto note = [&](const Tensor& grad) { seen.push_back(grad.flatten() / scale.value_or(1)); };
    const auto hook = [&](const Tensor& grad) {
      note(grad);
      return grad * 2;
    };
    manual_seed(2);
    Tensor hidden;
    const auto net = make_net(device, [&](const Tensor& x) {
      hidden = tanh(x);
      hidden.retain_grad();
      x.register_hook(hook);
      return hidden;
    });
    dist::Parallel parallel = dist::parallelize(*net, mesh);
    net->get_parameter("1.weight").register_hook(hook);
    optim::GradScaler scaler({.init_scale = scale.value_or(1), .enabled = scale.has_value()});
    const Batch batch = share_of(samples(6), mesh, device);
    const auto pass = [&] {
      if (is_plain) {
        scaler.backward(class_loss((*net)(batch[0]), batch));
      } else {
        parallel.forward_backward(batch, class_loss, {.scaler = &scaler});
      }
    };
    parallel.no_sync(pass);
    note(net->get_parameter("0.weight").grad());
    pass();
    note(hidden.grad());
    for (const Tensor& parameter : net->parameters()) note(parameter.grad());
    RANK_REQUIRE(scaler.loss_scale().item<double>() == scale.value_or(1));
    return cat(seen);
  };
  test::on_ranks(3, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const Tensor expected = gradients(mesh, std::nullopt);
    test::expect_match(gradients(mesh, 1024), expected, rounding);
  });
}

TEST_CASE("fp16: a weight that is cast and broadcast has its gradient summed over the batch in f32", "[device]") {
  nn::Linear layer(2, 1);
  layer.to(test::device());
  const Tensor weight = layer.weight;
  const Tensor grad = full({4, 2}, 32768.0, {.dtype = DType::f16, .device = test::device()});
  weight.to(DType::f16).expand({4, 2}).backward(grad);
  (zeros_like(grad) + weight[0].to(DType::f16)).backward(grad);
  test::require_close(weight.grad().flatten(), {8 * 32768.0, 8 * 32768.0});
}

}  // namespace same_run_scaling_test
