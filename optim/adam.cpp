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
  std::vector<Array> outputs;
  outputs.reserve(group.pieces.size() * op::AdamUpdate::outputs_per_parameter);
  for (const PieceUpdate& piece : group.pieces) {
    outputs.insert(outputs.end(), {piece.weight, piece.rounded_copy, piece.state("exp_avg"), piece.state("exp_avg_sq"),
                                   piece.slot->state_like("step", {}, DType::i64, piece.weight.device())});
  }
  launch(op::AdamUpdate{.beta1 = options_.betas[0],
                        .beta2 = options_.betas[1],
                        .eps = options_.eps,
                        .weight_decay = group.weight_decay,
                        .decoupled = decoupled_,
                        .beta2_growth = options_.beta2_growth},
         group.inputs(), std::move(outputs));
}

}  // namespace tessera::optim
