// Random combinations of every distributed feature, against one rank in plain eager code.

#include "tests/distributed/random_layouts.h"

#include "autograd/modes.h"
#include "tests/distributed/tensor_support.h"

namespace random_layouts_test {

using namespace tessera;
using namespace tessera::test::combinations;

namespace {

constexpr int64_t steps = 3;

struct Outcome {
  Tensor initial_weights;
  std::vector<Tensor> losses{};  ///< Of training and evaluation in turn.
  std::vector<Tensor> norms{};
  StateDict first_gradients{};
  Tensor update{};
};

/// What differs between one rank and many.
struct Passes {
  std::function<Tensor(const data::Batch&, optim::GradScaler&, bool is_last)> train;
  std::function<Tensor(const data::Batch&)> evaluate;
  std::function<Tensor(const Tensor& parameter, optim::GradScaler&, optim::Optimizer&)> unscaled_gradient;
};

Outcome train(const Combination& drawn, nn::ModuleBase& model, const Passes& passes) {
  const auto optimizer = make_optimizer(drawn, model);
  const auto scaler = make_scaler(drawn, model);
  Outcome outcome{all_weights(model)};
  for (int64_t step = 0; step < steps; ++step) {
    optimizer->zero_grad();
    if (drawn.accumulates) passes.train(global_batch(drawn, steps + step), *scaler, false);
    const Tensor loss = passes.train(global_batch(drawn, step), *scaler, true);
    for (const auto& [name, parameter] : step == 0 ? model.named_parameters() : nn::NamedTensors()) {
      const Tensor grad = passes.unscaled_gradient(parameter, *scaler, *optimizer);
      if (grad.defined()) outcome.first_gradients[name] = grad.cpu().clone();
    }
    const optim::StepResult result = scaler->step(*optimizer, drawn.step);
    scaler->update();
    const bool overflowed = drawn.overflows && step == overflowing_step;
    RANK_REQUIRE(result.skipped.item<bool>() == overflowed);
    if (overflowed) continue;

    outcome.losses.push_back(loss.to(Device::cpu(), DType::f64));
    if (drawn.step.clip_norm) {
      RANK_REQUIRE(result.grad_norm.item<double>() > *drawn.step.clip_norm);
      outcome.norms.push_back(result.grad_norm.cpu());
    }
    if (drawn.reloads) {
      optimizer->load_state_dict(optimizer->state_dict());
      model.load_state_dict(model.state_dict());
    }
    model.eval();
    outcome.losses.push_back(passes.evaluate(global_batch(drawn, 2 * steps)).to(Device::cpu(), DType::f64));
    model.train();
  }
  outcome.update = all_weights(model) - outcome.initial_weights;
  return outcome;
}

Outcome train_alone(Combination drawn) {
  drawn.reloads = false;
  const auto model = make_model(drawn, test::device());
  const auto loss_for = [&](const data::Batch& given) {
    const data::Batch batch = given.to(test::device());
    const SamplePositionGuard position(batch.position());
    const AutocastGuard autocast(drawn.precision.autocast);
    return loss_of((*model)(batch[0]), batch);
  };
  const auto learn = [&](const data::Batch& batch, optim::GradScaler& scaler, bool /*is_last*/) {
    const Tensor loss = loss_for(batch);
    scaler.backward(loss);
    return loss.detach();
  };
  const auto gradient = [](const Tensor& parameter, optim::GradScaler& scaler, optim::Optimizer& optimizer) {
    scaler.unscale_(optimizer);
    return parameter.grad();
  };
  return train(drawn, *model, {learn, loss_for, gradient});
}

Outcome train_spread(const Combination& drawn, const dist::ProcessGroup& group) {
  const auto model = make_model(drawn, group.device());
  for (const auto& [name, block] : model->get_submodule("blocks").named_children()) {
    block->set_recompute(drawn.recomputes);
  }
  const dist::Mesh mesh(group, drawn.mesh);
  dist::Parallel parallel = dist::parallelize(*model, mesh, drawn.parallel);
  dist::PassOptions options{.micro_batch_size = drawn.micro_batch_size, .autocast = drawn.precision.autocast};
  const auto learn = [&](const data::Batch& batch, optim::GradScaler& scaler, bool is_last) {
    options.scaler = &scaler;
    Tensor loss;
    const auto pass = [&] { loss = parallel.forward_backward(share_of(batch, mesh.data()), loss_of, options); };
    is_last ? pass() : parallel.no_sync(pass);
    return loss;
  };
  const auto evaluate = [&](const data::Batch& batch) {
    return parallel.evaluate(share_of(batch, mesh.data()), {loss_of}, options)[0];
  };
  const auto gradient = [&](const Tensor& parameter, optim::GradScaler&, optim::Optimizer&) {
    return parallel.full_grad(parameter);
  };
  return train(drawn, *model, {learn, evaluate, gradient});
}

void check_combination(uint64_t seed) {
  const Combination drawn = draw(seed);
  INFO(describe(drawn));
  const Outcome expected = train_alone(drawn);
  REQUIRE(expected.update.norm().item<double>() > 0);
  const Bounds& bounds = drawn.precision.bounds;
  test::on_ranks(drawn.ranks(), [&](dist::ProcessGroup& group) {
    const Outcome actual = train_spread(drawn, group);
    RANK_REQUIRE(equal(actual.initial_weights, expected.initial_weights));
    RANK_REQUIRE(actual.first_gradients.size() == expected.first_gradients.size());
    for (const auto& [name, gradient] : expected.first_gradients) {
      test::expect_match(actual.first_gradients.at(name), gradient, bounds.gradient, "the gradient of " + name);
    }
    test::expect_match(stack(actual.losses), stack(expected.losses), bounds.loss, "the losses");
    if (drawn.step.clip_norm)
      test::expect_match(stack(actual.norms), stack(expected.norms), bounds.gradient, "the norms");
    test::expect_match(actual.update, expected.update, bounds.update, "the update");
  });
}

}  // namespace

TEST_CASE("Random combinations of distributed features match one rank", "[ranks][heavy]") {
  check_combination(GENERATE(range(0, 36)));
}

TEST_CASE("500 more random combinations match one rank", "[.slow]") { check_combination(GENERATE(range(1000, 1500))); }

}  // namespace random_layouts_test
