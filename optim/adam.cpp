#include "optim/adam.h"

#include "core/dispatch/launch.h"
#include "core/errors/require.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

Adam::Adam(const ParamGroups& params, const Options& options, bool decoupled)
    : Optimizer(params, options.lr, options.weight_decay.value_or(decoupled ? 0.01 : 0)),
      options_(options),
      decoupled_(decoupled) {
  const std::string_view name = decoupled ? "AdamW" : "Adam";
  for (const double beta : options.betas) {
    if (!(beta >= 0 && beta < 1)) fail("{}: a beta is {}; each must be at least 0 and below 1", name, beta);
  }
  require_non_negative(name, "eps", options.eps);
  require_non_negative(name, "beta2_growth", options.beta2_growth);
  OptimizerAccess::state(*this).state_names = {"exp_avg", "exp_avg_sq", "step"};
}

void Adam::update_group(const GroupUpdate& group) {
  op::AdamUpdate update{.rule = {.beta1 = options_.betas[0],
                                 .beta2 = options_.betas[1],
                                 .eps = options_.eps,
                                 .weight_decay = group.weight_decay,
                                 .decoupled = decoupled_,
                                 .beta2_growth = options_.beta2_growth},
                        .operands = group.operands()};
  for (size_t index = 0; index < group.pieces.size(); ++index) {
    const PieceUpdate& piece = group.pieces[index];
    op::ParameterUpdate& parameter = update.operands.parameters[index];
    parameter.first_moment = piece.state("exp_avg");
    parameter.second_moment = piece.state("exp_avg_sq");
    parameter.step = piece.slot->state_like("step", {}, DType::i64, piece.weight.device());
  }
  launch(update);
}

}  // namespace tessera::optim
