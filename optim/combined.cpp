#include "optim/combined.h"

#include "core/errors/fail.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

namespace {

std::vector<ParamGroup> groups_of_all(const std::vector<std::shared_ptr<Optimizer>>& parts) {
  std::vector<ParamGroup> groups;
  for (const std::shared_ptr<Optimizer>& part : parts) {
    if (part == nullptr) fail("Combined: an optimizer is null");
    groups.insert(groups.end(), part->param_groups().begin(), part->param_groups().end());
  }
  return groups;
}

}  // namespace

Combined::Combined(std::vector<std::shared_ptr<Optimizer>> parts)
    : Optimizer(groups_of_all(parts), 0), parts_(std::move(parts)) {
  auto own = OptimizerAccess::state(*this).slots.begin();
  auto initial_lr = OptimizerAccess::state(*this).initial_lrs.begin();
  for (const std::shared_ptr<Optimizer>& part : parts_) {
    for (const double lr : OptimizerAccess::state(*part).initial_lrs) *initial_lr++ = lr;
    for (const ParameterSlot& slot : OptimizerAccess::state(*part).slots) {
      if (!slot.state.empty()) fail("Combined: an optimizer already has state; combine them first, then step or load");
      *own++ = slot;
    }
  }
}

void Combined::update_group(const GroupUpdate& /*group*/) {
  fail("step: a group was added to a Combined optimizer, and has no rule; add it to a part before combining them");
}

}  // namespace tessera::optim
