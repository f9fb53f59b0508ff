// Layers whose backward functions or weights are unlike a Linear's, and the optimizers that are not kernels.

#include "autograd/grad.h"
#include "nn/convolution_nd.h"
#include "nn/recurrent.h"
#include "nn/weight_norm.h"
#include "optim/lbfgs.h"
#include "optim/rmsprop.h"
#include "tests/distributed/zero_support.h"

namespace zero_layers_test {

using namespace tessera;
using namespace test::zero;

namespace {

struct SequenceModel : nn::Module {
  SequenceModel() { nn::utils::weight_norm(up); }

  nn::Conv1d& conv = add<nn::Conv1d>("conv", 2, 3, 3, {.padding = 1});
  nn::ConvTranspose1d& up = add<nn::ConvTranspose1d>("up", 3, 3, 2);
  nn::LSTM& lstm = add<nn::LSTM>("lstm", 3, 5, {.num_layers = 2, .batch_first = true, .bidirectional = true});
  nn::GRU& gru = add<nn::GRU>("gru", 10, 3, {.batch_first = true});

  Tensor forward(const Tensor& x) override {
    const Tensor steps = up(elu(conv(x))).transpose(1, 2);
    return std::get<1>(gru(std::get<0>(lstm(steps, {}, tensor({4, 2})))))[0];
  }
};

}  // namespace

TEST_CASE("zero: Conv1d, LSTM and GRU train as on one rank, with RMSprop and a gradient penalty", "[ranks][device]") {
  const Script script = [](Run& run) {
    manual_seed(6);
    const auto made = std::make_shared<SequenceModel>();
    made->to(DType::f64);
    SequenceModel& model = run.spread(made);
    optim::RMSprop optimizer(model.parameters(), {.eps = 1e-3, .momentum = 0.5, .centered = true});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      run.backward([&](int rank) {
        const Tensor x = noise({2, 2, 3}, 10 * step + rank, {DType::f64, run.device()}).requires_grad_();
        Tensor loss = square(model(x) - 0.5).mean();
        if (step < 2) return loss;
        return loss + 100 * square(grad({loss}, {x}, {.create_graph = true})[0]).sum();
      });
      run.note_gradients();
      optimizer.step();
      if (step == 1) optimizer.load_state_dict(optimizer.state_dict());
    }
    run.note_weights();
    run.note_state(optimizer.state_dict());
  };
  require_as_one_rank(script, f64_bounds, {{.zero_stage = 1}, {.zero_stage = 3, .whole_tensor_size = 0}});
}

TEST_CASE("zero: L-BFGS and a late weight_norm refuse distributed parameters", "[ranks][device]") {
  test::on_ranks(2, [](dist::World& world) {
    nn::Linear layer(2, 2);
    const dist::Parallel parallel = dist::parallelize(layer, dist::Mesh(world), {.zero_stage = 3});
    RANK_REQUIRE_ERROR(optim::LBFGS(layer.parameters()), "LBFGS", "distributed across ranks");
    RANK_REQUIRE_ERROR(nn::utils::weight_norm(layer), "weight_norm", "before dist::parallelize");
  });
}

}  // namespace zero_layers_test
