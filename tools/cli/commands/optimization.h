#pragma once

#include <memory>

#include "nn/module_base.h"
#include "optim/schedule.h"
#include "tools/cli/options/settings.h"

namespace tessera::cli {

std::unique_ptr<optim::Optimizer> make_optimizer(const nn::ModuleBase& model, const Settings& settings, int64_t steps);

/// The length of the run, on a training set of `samples`. Throws InputError if those make no batch.
int64_t total_steps(const Settings& settings, int64_t samples);

optim::Schedule make_schedule(const Settings& settings, int64_t steps);

}  // namespace tessera::cli
