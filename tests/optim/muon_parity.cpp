#include "optim/adam.h"
#include "optim/combined.h"
#include "optim/muon.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "tests/nn/parity.h"

namespace muon_parity {

// The twin of tests/oracle/muon.py.

using namespace tessera;
using namespace tessera::optim;

namespace {

using Tensors = std::vector<Tensor>;

Tensors matrices(DType dtype) {
  Tensors weights;
  for (const Shape& shape : {Shape{6, 10}, Shape{12, 5}, Shape{6, 10}, Shape{4, 3, 2, 2}}) {
    weights.push_back(test::noise(shape, weights.size(), dtype).requires_grad_());
  }
  return weights;
}

Tensor flat(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.detach().flatten();
  return cat(tensors);
}

void set_gradients(const Tensors& weights, size_t step) {
  for (size_t i = 0; i < weights.size(); ++i)
    weights[i].set_grad(test::noise(weights[i].shape(), 10 * step + i, weights[i].dtype()));
}

double error_of_update(const std::string& name, DType dtype, const MuonOptions& options) {
  const Tensors weights = matrices(dtype);
  const Tensor start = flat(weights);
  Muon optimizer(weights, options);
  for (size_t step = 0; step < 4; ++step) {
    set_gradients(weights, step);
    optimizer.step();
  }
  return test::relative_error(flat(weights) - start,
                              load_safetensors(test::fixture_path("muon"), test::device()).at(name) - start);
}

std::unique_ptr<Combined> muon_and_adam(const Tensors& weights) {
  return std::make_unique<Combined>(
      std::vector{part<Muon>({weights[0], weights[1]}), part<AdamW>({weights[2], weights[3]})});
}

}  // namespace

TEST_CASE("Muon matches its definition by singular values in f64, and PyTorch in bf16", "[device]") {
  CHECK(error_of_update("exact", DType::f64,
                        {.lr = 0.24,
                         .weight_decay = 0,
                         .momentum = 0.6,
                         .ns_steps = 3,
                         .ns_dtype = DType::f64,
                         .normalize_weights = true}) < 1e-12);
  // bf16 has 8 bits, and the two round at different places in fifteen products.
  CHECK(error_of_update("default", DType::f32, {.lr = 0.1, .weight_decay = 0.2}) < 0.03);
  CHECK(error_of_update(
            "options", DType::f32,
            {.lr = 0.1, .weight_decay = 0.2, .nesterov = false, .adjust_lr_fn = MuonScaling::match_rms_adamw}) < 0.03);
  REQUIRE_ERROR(Muon({ones({3}).requires_grad_()}), "Muon", "[3]", "second optimizer");
}

TEST_CASE("Combined steps as its parts do, with one norm, one verdict and one saved state", "[device]") {
  const Tensors together = matrices(DType::f32);
  const Tensors apart = matrices(DType::f32);
  std::unique_ptr<Combined> combined = muon_and_adam(together);
  Muon muon({apart[0], apart[1]});
  AdamW adam({apart[2], apart[3]});
  for (size_t step = 0; step < 3; ++step) {
    set_gradients(together, step);
    together[3].grad().fill_(INFINITY);
    CHECK(combined->step({.clip_norm = 1}).skipped.item<bool>());

    set_gradients(together, step);
    set_gradients(apart, step);
    const Tensor norm = combined->step({.clip_norm = 1}).grad_norm;
    test::require_close(norm, clip_grad_norm_(apart, 1));
    muon.step();
    adam.step();
    test::require_close(flat(together), flat(apart), {.atol = 1e-4});

    const StateDict saved = combined->state_dict();
    combined = muon_and_adam(together);
    combined->load_state_dict(saved);
    test::require_close(saved.at("state.1.momentum_buffer"), muon.state_dict().at("state.1.momentum_buffer"));
    REQUIRE_INPUT_ERROR(
        AdamW({ParamGroup{{apart[0], apart[1]}}, ParamGroup{{apart[2], apart[3]}}}).load_state_dict(saved), "state.0.");
  }
  REQUIRE_ERROR(Combined({part<SGD>(apart, {.lr = 1}), part<SGD>(apart)}), "listed twice");
}

TEST_CASE("A group's own schedule replaces the scheduler's") {
  const Tensors weights = matrices(DType::f32);
  SGD optimizer({ParamGroup{.params = {weights[0]}, .schedule = linear_schedule(2)}, ParamGroup{{weights[1]}}},
                {.lr = 1});
  LRScheduler scheduler(optimizer, linear_schedule(4));
  scheduler.step();
  CHECK(optimizer.lr(0) == 0.5);
  CHECK(optimizer.lr(1) == 0.75);
}

}  // namespace muon_parity
