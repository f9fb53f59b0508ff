#include "autograd/engine/tape.h"
#include "autograd/ops/elementwise.h"
#include "core/errors/fail.h"
#include "nn/experts/routing.h"
#include "nn/mixture_of_experts.h"

namespace tessera::nn {

using namespace detail;

struct BalanceLoss::State {
  RoutingTotals totals;
  Tensor mask;
  std::function<void(const Tensor&)> sum_over_peers;
  std::vector<HookHandle> hooks{};
  // For each call of a layer.
  std::vector<Tensor> probabilities{};
  std::vector<double> factors{};
};

BalanceLoss::BalanceLoss(const ModuleBase& model, const Tensor& mask) {
  const std::vector<MixtureOfExperts*> layers = mixtures_in(model);
  RoutingTotals totals("BalanceLoss", layers);
  state_ = std::make_unique<State>(State{std::move(totals), mask, RouterState::of(*layers.front())->sum_over_peers});
  for (const MixtureOfExperts* layer : layers) {
    RouterState& router = *RouterState::of(*layer);
    state_->hooks.push_back(
        router.hooks.add([&state = *state_, &router](const Tensor& probabilities, const Tensor& chosen) {
          state.totals.add(probabilities, chosen, state.mask);
          state.probabilities.push_back(probabilities);
          state.factors.push_back(router.gradient_factor());
          return probabilities;
        }));
  }
}

BalanceLoss::~BalanceLoss() {
  for (const HookHandle& hook : state_->hooks) hook.remove();
}

Tensor BalanceLoss::value() const {
  const std::vector<Tensor>& inputs = state_->probabilities;
  if (inputs.empty()) fail("BalanceLoss::value: no layer has run since it was made; call the model in between");
  const RoutingTotals totals = state_->totals.summed(state_->sum_over_peers);
  const DType dtype = inputs.front().dtype();
  std::vector<Shape> shapes;
  shapes.reserve(inputs.size());
  for (const Tensor& input : inputs) shapes.push_back(input.shape());
  enum class Saved : uint8_t { slope, mask };
  return record("balance_loss", inputs, array_of(totals.loss().to(dtype)),
                {array_of(totals.slope().to(dtype)), array_or_none(state_->mask)},
                [shapes = std::move(shapes), factors = state_->factors](Backward& pass) {
                  const Tensor slope = wrap(pass.saved(Saved::slope)) * pass.grad_tensor();
                  const Tensor mask = wrap(pass.saved(Saved::mask));
                  for (size_t call = 0; call < shapes.size(); ++call) {
                    if (pass.needs(call))
                      pass.set(call, gradient_from_slope(slope * factors[call], mask, shapes[call]));
                  }
                });
}

}  // namespace tessera::nn
