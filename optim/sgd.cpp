#include "optim/sgd.h"

#include "core/dispatch/launch.h"
#include "core/errors/require.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

SGD::SGD(const ParamGroups& params, const Options& options)
    : Optimizer(params, options.lr, options.weight_decay), options_(options) {
  require_non_negative("SGD", "momentum", options.momentum);
  if (options.nesterov && options.momentum == 0) fail("SGD: Nesterov needs a momentum above 0");
  auto& names = OptimizerAccess::state(*this).state_names.emplace();
  if (options.momentum > 0) names.emplace_back("momentum_buffer");
}

void SGD::update_group(const GroupUpdate& group) {
  std::vector<Array> outputs;
  outputs.reserve(group.pieces.size() * op::SgdUpdate::outputs_per_parameter);
  for (const PieceUpdate& piece : group.pieces) {
    outputs.insert(outputs.end(), {piece.weight, piece.rounded_copy,
                                   options_.momentum > 0 ? piece.state("momentum_buffer") : Array()});
  }
  launch(op::SgdUpdate{options_.momentum, group.weight_decay, options_.nesterov}, group.inputs(), std::move(outputs));
}

}  // namespace tessera::optim
