// The 16-bit copies of weights that an update writes for the next replay, and random networks through every rewrite.

#include <random>

#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/memory.h"
#include "nn/linear.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "tests/support/graphs.h"

namespace graph_weights_test {

using namespace tessera;

namespace {

Tensor noise(const Shape& shape) { return randn(shape, {.device = test::device()}); }

/// A step that returns what its layers make of the input before the update, and so shows any stale copy at once.
struct Layers {
  Tensor forward(const Tensor& x) const {
    const AutocastGuard autocast(DType::bf16);
    return linear(conv2d(conv2d(x, first, {}, {.padding = 1}), second).flatten(1), matrix, bias);
  }

  Tensor train(const Tensor& x) {
    optimizer.zero_grad();
    std::vector<Tensor> outputs;
    for (const Tensor& micro_batch : x.chunk(micro_batches)) {
      outputs.push_back(forward(micro_batch));
      sin(outputs.back()).sum().backward();
    }
    optimizer.step({.clip_norm = 1});
    return cat(outputs);
  }

  /// Takes steps, and requires of each what eager mode makes of the weights as they are.
  void check(int count, int64_t batch = 4) {
    for (; count > 0; --count) {
      const Tensor x = noise({batch, 3, 2, 2});
      const Tensor expected = [&] {
        const NoGradGuard no_grad;
        std::vector<Tensor> outputs;
        for (const Tensor& micro_batch : x.chunk(micro_batches)) outputs.push_back(forward(micro_batch));
        return cat(outputs);
      }();
      const Tensor actual = step(x);
      REQUIRE_AS_EAGER(actual, expected, 1e-2);
    }
  }

  /// How many copies the next replay makes.
  size_t copies() {
    const Tensor x = noise({4, 3, 2, 2});
    return test::operations_of([&] { step(x); }).count("copy");
  }

  int64_t micro_batches = 1;
  Tensor first = noise({4, 3, 3, 3}).requires_grad_();
  Tensor second = noise({5, 4, 2, 2}).requires_grad_();
  Tensor matrix = noise({6, 5}).requires_grad_();
  Tensor bias = noise({6}).requires_grad_();
  // So large a rate that a copy one step old is far off.
  optim::AdamW optimizer{std::vector{first, second, matrix, bias}, {.lr = 0.2}};
  Graph<Tensor(const Tensor&)> step{[this](const Tensor& x) { return train(x); }, {.check_every = 0}};
};

/// Random stacks of the layers that rewrites look for, on [N, 8, 4, 4].
class Network {
 public:
  explicit Network(uint64_t seed) {
    std::mt19937_64 dice(seed);
    manual_seed(seed);
    for (size_t count = 2 + dice() % 4; count > 0; --count) {
      const uint64_t kind = dice() % 6;
      const int64_t window = kind == 0 ? 2 : 1 + 2 * static_cast<int64_t>(dice() % 2);
      const Shape shape = kind < 3 ? Shape{8, 8, window, window} : Shape{8, 8};
      layers_.push_back({kind, dice() % 4, dice() % 2 == 0, (noise(shape) / (3 * shape.back())).requires_grad_(),
                         noise({8}).requires_grad_()});
      // Some weights are frozen, and some are used twice.
      if (dice() % 6 > 0) parameters.push_back(layers_.back().weight);
      parameters.push_back(layers_.back().bias);
      if (dice() % 6 == 0) layers_.push_back(layers_.back());
    }
  }

  Tensor operator()(Tensor x) const {
    for (const Layer& layer : layers_) x = layer.is_residual ? x + layer(x) : layer(x);
    return x;
  }

  std::vector<Tensor> parameters;

 private:
  struct Layer {
    Tensor activate(const Tensor& x) const {
      if (activation < 2) return gelu(x, activation == 0 ? GeluForm::tanh : GeluForm::erf);
      return activation == 2 ? silu(x) : relu(x);
    }

    Tensor operator()(const Tensor& x) const {
      if (kind == 0) return interpolate(conv2d(x, weight, bias, {.stride = 2}), {.scale_factor = 2});
      if (kind < 3) {
        const Tensor y = conv2d(x, weight, {}, {.padding = weight.size(2) / 2});
        const Tensor z = activate(batch_norm(y, {}, {}, {}, bias, true));
        return kind == 1 ? z : interpolate(max_pool2d(z, 2), {.scale_factor = 2});
      }
      const Tensor tokens = x.permute({0, 2, 3, 1});
      const Tensor y = linear(kind == 3 ? tokens : layer_norm(tokens, {8}, bias), weight, bias);
      return (kind == 5 ? y : activate(y)).permute({0, 3, 1, 2});
    }

    uint64_t kind;
    uint64_t activation;
    bool is_residual;
    Tensor weight;
    Tensor bias;
  };

  std::vector<Layer> layers_;
};

void check_network(uint64_t seed) {
  INFO("seed " << seed);
  const std::optional<DType> precision =
      seed % 3 == 0 ? std::nullopt : std::optional(seed % 3 == 1 ? DType::f16 : DType::bf16);
  const auto notes_of = [&](bool graphs) {
    const Network network(seed);
    optim::SGD optimizer(network.parameters, {.lr = 0.02});
    const auto function = [&](const Tensor& x) {
      optimizer.zero_grad();
      Tensor y;
      for (const Tensor& micro_batch : x.chunk(seed % 4 == 0 ? 2 : 1)) {
        const AutocastGuard autocast(precision);
        y = network(micro_batch);
        (y * micro_batch).mean().backward();
      }
      optimizer.step();
      return y;
    };
    auto step = graph(function);
    std::vector<Tensor> notes;
    for (int call = 0; call < 6; ++call) {
      const Tensor x = noise({4, 4, 4, 8}).permute({0, 3, 1, 2});
      notes.push_back((graphs ? step(x) : function(x)).detach());
    }
    REQUIRE((!graphs || step.stats().replays >= 3));
    std::vector<Tensor> gradients;
    gradients.reserve(network.parameters.size());
    for (const Tensor& parameter : network.parameters) gradients.push_back(parameter.grad().flatten());
    notes.push_back(cat(gradients));
    return notes;
  };
  const std::vector<Tensor> expected = notes_of(false);
  const std::vector<Tensor> actual = notes_of(true);
  for (size_t index = 0; index < actual.size(); ++index) {
    INFO("note " << index);
    REQUIRE_AS_EAGER(actual[index], expected[index], precision ? 0.1 : 1e-3);
  }
}

}  // namespace

TEST_CASE("graph: a replay copies a weight only when something else has changed it", "[device][math]") {
  Layers layers;
  layers.micro_batches = GENERATE(1, 2);
  layers.check(6);
  const size_t usual = layers.copies();
  CHECK(layers.copies() == usual);
  for (const Tensor& weight : layers.optimizer.parameters()) {
    weight.detach().mul_(-1);
    CHECK(layers.copies() == usual + 1);
    weight.detach().select(0, 1).fill_(3);
    layers.check(2);
    CHECK(layers.copies() == usual);
  }
}

TEST_CASE("graph: weights' copies stay right after skips, eager steps and other recordings", "[device][math]") {
  Layers layers;
  layers.check(6);
  const Tensor before = layers.matrix.detach().clone();
  layers.step(noise({4, 3, 2, 2}) * HUGE_VAL);
  test::require_close(layers.matrix, before, {.rtol = 0, .atol = 0});
  layers.check(2);
  layers.train(noise({4, 3, 2, 2}));
  layers.check(2);
  // Another batch size has its own plan, in the same arena.
  for (int round = 0; round < 5; ++round) {
    layers.check(1, 9);
    layers.check(1);
  }
  // This one writes over the arena, and leaves the weights alone.
  auto either =
      graph([&](const Tensor& x,
                bool trains) { return trains ? layers.train(x) : sin(interpolate(x, {.scale_factor = 20})).sum(); },
            {.check_every = 3});
  for (int call = 0; call < 24; ++call) {
    const Tensor x = noise({4, 3, 2, 2});
    const Tensor expected = layers.forward(x).detach();
    const Tensor actual = either(x, call % 3 > 0);
    if (call % 3 > 0) REQUIRE_AS_EAGER(actual, expected, 1e-2);
  }
  CHECK(either.stats().replays >= 10);
}

TEST_CASE("graph: a weight that is written through its address is read afresh", "[device]") {
  Layers layers;
  layers.check(6);
  const Tensor alias = from_blob(layers.matrix.data_ptr(), layers.matrix.shape(), {.device = test::device()});
  for (int round = 0; round < 3; ++round) {
    alias.mul_(-1);
    layers.check(1);
  }
}

TEST_CASE("graph: a copy that is read after the update keeps the old weight", "[device]") {
  const Tensor weight = zeros({3}, {.device = test::device()}).requires_grad_();
  optim::SGD optimizer(std::vector{weight}, {.lr = 1});
  auto step = graph([&] {
    optimizer.zero_grad();
    const Tensor before = weight.to(DType::bf16);
    before.sum().backward();
    optimizer.step();
    return std::vector{-before, -weight.to(DType::bf16)};
  });
  for (int call = 0; call < 6; ++call) {
    const std::vector<Tensor> both = step();
    CHECK(both[0][0].item<double>() == call);
    CHECK(both[1][0].item<double>() == call + 1);
  }
}

TEST_CASE("graph: converting a model back and forth replaces its recording, and holds no more memory", "[device]") {
  nn::Linear layer(32, 32);
  layer.to(test::device());
  auto step = graph([&](const Tensor& x) {
    layer.zero_grad();
    layer(x).sum().backward();
  });
  std::vector<int64_t> held;
  for (int round = 1; round <= 4; ++round) {
    const int64_t replays = step.stats().replays;
    for (int call = 0; call < 6; ++call) step(full({2, 32}, 1.0 * round, {.device = test::device()}));
    CHECK(step.stats().replays > replays);
    CHECK(layer.weight.grad()[0][0].item<double>() == 2 * round);
    held.push_back(memory_stats(test::device()).allocated_bytes);
    layer.to(DType::f64);
    layer.to(DType::f32);
  }
  CHECK(held.back() == held[1]);
}

TEST_CASE("graph: random networks train as they do eagerly", "[device][math]") {
  for (uint64_t seed = 0; seed < 36; ++seed) check_network(seed);
}

TEST_CASE("graph: 2,000 more random networks train as they do eagerly", "[.slow]") {
  for (uint64_t seed = 1000; seed < 3000; ++seed) check_network(seed);
}

}  // namespace graph_weights_test
