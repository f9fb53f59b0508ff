#include "optim/lbfgs.h"

#include <map>

#include "autograd/graph.h"
#include "optim/grad_scaler.h"
#include "tests/nn/parity.h"

namespace lbfgs_test {

// The twin of tests/oracle/lbfgs.py.

using namespace tessera;
using optim::LBFGS;

namespace {

/// A row for each step: its first loss, its number of evaluations, and the parameters after it.
Tensor trajectory(const LBFGS::Options& options, bool reloads) {
  const Tensor a = test::noise({2, 2}, 0).requires_grad_();
  const Tensor b = test::noise({4}, 1).requires_grad_();
  const Tensor unused = test::noise({}, 2).requires_grad_();
  std::optional<LBFGS> optimizer(std::in_place, std::vector{a, b, unused}, options);
  std::vector<Tensor> rows;
  for (int step = 0; step < 5; ++step) {
    if (reloads) {
      const test::TempDir folder;
      save_safetensors(optimizer->state_dict(), folder.path() / "state.safetensors");
      optimizer.emplace(std::vector{a, b, unused}, options).set_lr(0);
      optimizer->load_state_dict(load_safetensors(folder.path() / "state.safetensors"));
    }
    int evaluations = 0;
    const Tensor first = optimizer->step([&] {
      ++evaluations;
      optimizer->zero_grad();
      Tensor loss = (10 * square(b - square(a.flatten())) + square(1 - a.flatten()) + sin(5 * b) / 4).sum();
      loss.backward();
      return loss;
    });
    rows.push_back(
        cat({first.flatten(), full({1}, evaluations, a.options()), a.flatten(), b, unused.flatten()}).detach());
  }
  return stack(rows);
}

}  // namespace

TEST_CASE("L-BFGS follows PyTorch, also when it is saved and loaded between steps", "[device]") {
  constexpr auto wolfe = optim::LineSearch::strong_wolfe;
  const std::map<std::string, LBFGS::Options> cases = {
      {"fixed steps", {.lr = 0.2, .max_iter = 4, .history_size = 3}},
      {"search", {.max_iter = 4, .max_eval = 30, .line_search_fn = wolfe}},
      {"search from afar", {.lr = 30, .max_iter = 3, .max_eval = 30, .history_size = 2, .line_search_fn = wolfe}},
      {"trials near an end", {.lr = 300, .max_iter = 2, .max_eval = 30, .line_search_fn = wolfe}},
      {"search from nearby", {.lr = 1e-3, .max_iter = 3, .max_eval = 30, .line_search_fn = wolfe}},
      {"few evaluations", {.lr = 5, .max_iter = 4, .max_eval = 3, .line_search_fn = wolfe}},
      {"to the tolerances", {.tolerance_grad = 1e-3, .tolerance_change = 1e-6, .line_search_fn = wolfe}},
  };
  const StateDict expected = test::read_fixture("lbfgs", "");
  REQUIRE(test::names_in(expected) == test::names_in(cases));
  const bool reloads = GENERATE(false, true);
  for (const auto& [name, options] : cases) {
    INFO(name);
    test::require_close(trajectory(options, reloads), expected.at(name), {.rtol = 1e-8, .atol = 1e-8});
  }
}

TEST_CASE("L-BFGS backs away from a loss of NaN", "[device]") {
  const Tensor x = full({}, 3.0, {.dtype = DType::f64, .device = test::device(), .requires_grad = true});
  LBFGS optimizer({x}, {.lr = 10, .max_eval = 200, .line_search_fn = optim::LineSearch::strong_wolfe});
  optimizer.step([&] {
    optimizer.zero_grad();
    Tensor loss = x - log(x);
    loss.backward();
    return loss;
  });
  REQUIRE(x.item<double>() == Approx(1).margin(1e-3));
}

TEST_CASE("L-BFGS says what it cannot do") {
  const Tensor x = ones({3}).requires_grad_();
  REQUIRE_ERROR(LBFGS({x, x}), "LBFGS", "twice");
  REQUIRE_ERROR(LBFGS({x, ones({1}, {.dtype = DType::bf16})}), "LBFGS", "parameter 1", "bf16");
  REQUIRE_ERROR(LBFGS({x}, {.history_size = 0}), "LBFGS", "history_size");

  LBFGS optimizer({x});
  REQUIRE_ERROR(optimizer.step([&] { return 2 * x; }), "LBFGS", "single element");
  REQUIRE_INPUT_ERROR(optimizer.load_state_dict(LBFGS({ones({2})}).state_dict()), "history.moves", "[0, 3]");
  REQUIRE_INPUT_ERROR(optimizer.load_state_dict({}), "'lr' is missing");
  auto step = graph([&](const Tensor& target) { return optimizer.step([&] { return mse_loss(x, target); }); });
  REQUIRE_ERROR(step(zeros({3})), "LBFGS", "graph");
  optim::GradScaler scaler;
  const auto scaled = [&] {
    Tensor loss = x.sum();
    scaler.backward(loss);
    return loss;
  };
  REQUIRE_ERROR(optimizer.step(scaled), "LBFGS", "scaler");
}

}  // namespace lbfgs_test
