#include "optim/rmsprop.h"

#include "autograd/ops/elementwise.h"
#include "core/errors/require.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

RMSprop::RMSprop(const ParamGroups& params, const Options& options)
    : CustomOptimizer(params, options.lr, options.weight_decay), options_(options) {
  require_probability("RMSprop", "alpha", options.alpha);
  require_non_negative("RMSprop", "eps", options.eps);
  require_non_negative("RMSprop", "momentum", options.momentum);
  auto& names = OptimizerAccess::state(*this).state_names.emplace(1, "square_avg");
  if (options.momentum > 0) names.emplace_back("momentum_buffer");
  if (options.centered) names.emplace_back("grad_avg");
}

void RMSprop::update(ParameterUpdate& parameter) {
  const Tensor grad =
      parameter.weight_decay == 0 ? parameter.grad : parameter.grad + parameter.weight_decay * parameter.weight;
  const double rate = 1 - options_.alpha;
  Tensor variance = parameter.state("square_avg").mul_(options_.alpha).add_(square(grad), rate);
  if (options_.centered) {
    // Rounding can take the difference below 0 when the gradient hardly varies.
    variance = relu(variance - square(parameter.state("grad_avg").lerp_(grad, rate)));
  }
  Tensor direction = grad / sqrt(variance).add_(options_.eps);
  if (options_.momentum > 0) direction = parameter.state("momentum_buffer").mul_(options_.momentum).add_(direction);
  parameter.weight -= parameter.lr * direction;
}

}  // namespace tessera::optim
