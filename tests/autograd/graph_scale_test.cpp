// Steps with very many launches.

#include "autograd/graph.h"
#include "autograd/ops.h"
#include "core/dispatch/fallbacks.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/sgd.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

namespace graph_scale_test {

using namespace tessera;

namespace {

struct Outcome {
  Tensor losses;
  Tensor first_weight;
  GraphStats stats;
};

Outcome train(int64_t layers, int64_t micro_batches, bool uses_graph) {
  manual_seed(1);
  nn::Sequential model;
  for (int64_t layer = 0; layer < layers; ++layer) model.append<nn::Linear>(layer % 3 * 4 + 1, (layer + 1) % 3 * 4 + 1);
  model.to(test::device());
  optim::SGD optimizer(model.parameters(), {.lr = 0.01 / static_cast<double>(micro_batches)});
  const auto step = [&](const Tensor& inputs) {
    optimizer.zero_grad();
    const Tensor total = zeros({}, inputs.options());
    for (const Tensor& input : inputs.chunk(micro_batches)) {
      const Tensor loss = model(input).mean();
      loss.backward();
      total.add_(loss.detach());
    }
    optimizer.step();
    return total;
  };
  auto graphed = graph(step);
  std::vector<Tensor> losses;
  for (int call = 0; call < 5; ++call) {
    const Tensor inputs = randn({64 * micro_batches, 1}).to(test::device());
    losses.push_back(uses_graph ? graphed(inputs) : step(inputs));
  }
  return {stack(losses), model.parameters().front().detach().clone(), graphed.stats()};
}

GraphStats require_as_eager(int64_t layers, int64_t micro_batches) {
  const Outcome eager = train(layers, micro_batches, /*uses_graph=*/false);
  const Outcome graphed = train(layers, micro_batches, /*uses_graph=*/true);
  REQUIRE_AS_EAGER(graphed.losses, eager.losses, 1e-4);
  REQUIRE_AS_EAGER(graphed.first_weight, eager.first_weight, 1e-4);
  return graphed.stats;
}

}  // namespace

TEST_CASE("graph: a step whose micro-batches would outweigh its tensors runs eagerly, and says so") {
  CHECK(require_as_eager(3, 8).replays > 0);
  CHECK(require_as_eager(3, 500).replays == 0);
  CHECK(std::ranges::count(detail::fallbacks(), "graph", &detail::Fallback::operation) == 1);
}

TEST_CASE("graph: a very deep step is replayed from an arena no larger than its live tensors") {
  constexpr int64_t layers = 2400;
  const GraphStats stats = require_as_eager(layers, 1);
  CHECK(stats.replays > 0);
  // Each three layers keep inputs of 256, 1280 and 2304 bytes, in blocks of 512.
  constexpr int64_t kept = layers / 3 * (1 + 3 + 5) * 512;
  CHECK(stats.arena_bytes >= kept - 512);
  CHECK(stats.arena_bytes < kept * 11 / 10);
}

}  // namespace graph_scale_test
