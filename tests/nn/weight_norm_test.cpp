#include "nn/weight_norm.h"

#include "autograd/graph.h"
#include "nn/convolution_nd.h"
#include "nn/linear.h"
#include "optim/sgd.h"
#include "tests/nn/parity.h"

namespace weight_norm_test {

// tests/nn/layers_parity.cpp compares outputs and gradients with PyTorch's.

using namespace tessera;

TEST_CASE("weight_norm: adding and removing it leaves the function unchanged", "[device]") {
  nn::Conv1d conv(2, 3, 2);
  conv.to(test::device());
  const Tensor x = test::noise({2, 2, 4}, 0, DType::f32);
  const Tensor before = conv(x);
  const std::optional<int64_t> dim = GENERATE(std::optional<int64_t>(0), 2, std::nullopt);
  for (int round = 0; round < 2; ++round) {
    nn::utils::weight_norm(conv, "weight", dim);
    REQUIRE(test::names_in(conv.state_dict()) == std::set<std::string>{"bias", "weight_g", "weight_v"});
    {
      const NoGradGuard no_grad;
      conv.get_parameter("weight_v").mul_(3);
    }
    test::require_close(conv(x), before);
    nn::utils::remove_weight_norm(conv);
    REQUIRE(test::names_in(conv.state_dict()) == std::set<std::string>{"bias", "weight"});
    test::require_close(conv(x), before);
  }
  REQUIRE_ERROR(nn::utils::weight_norm(conv, "kernel"), "weight_norm", "Conv1d", "'kernel'");
  REQUIRE_ERROR(nn::utils::remove_weight_norm(conv), "remove_weight_norm", "'weight_v'");
}

TEST_CASE("weight_norm: a graph with recomputation trains as eager mode does", "[device]") {
  const auto train = [](bool as_graph) {
    manual_seed(4);
    nn::Linear layer(3, 2);
    nn::utils::weight_norm(layer);
    layer.to(test::device());
    layer.set_recompute(as_graph);
    optim::SGD optimizer(layer.parameters(), {.lr = 0.1});
    const auto step = [&](const Tensor& x) {
      optimizer.zero_grad();
      square(layer(x) - 1).mean().backward();
      optimizer.step();
    };
    auto graphed = graph(step);
    for (size_t number = 0; number < 6; ++number) {
      const Tensor x = test::noise({4, 3}, number, DType::f32);
      as_graph ? graphed(x) : step(x);
    }
    if (as_graph) REQUIRE(graphed.stats().replays >= 3);
    return cat({layer.get_parameter("weight_v"), layer.get_parameter("weight_g")}, 1);
  };
  test::require_close(train(true), train(false));
}

}  // namespace weight_norm_test
