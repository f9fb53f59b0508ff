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
  op::SgdUpdate update{
      .rule = {.momentum = options_.momentum, .weight_decay = group.weight_decay, .nesterov = options_.nesterov},
      .operands = group.operands()};
  for (size_t index = 0; options_.momentum > 0 && index < group.pieces.size(); ++index) {
    update.operands.parameters[index].first_moment = group.pieces[index].state("momentum_buffer");
  }
  launch(update);
}

}  // namespace tessera::optim
