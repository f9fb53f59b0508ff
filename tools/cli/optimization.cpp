#include "tools/cli/optimization.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "optim/adam.h"
#include "optim/sgd.h"

namespace tessera::cli {
namespace {

optim::ParamGroups decay_groups(const nn::ModuleBase& model, const Settings& settings) {
  if (settings.decay_all) return model.parameters();
  optim::ParamGroup decayed;
  optim::ParamGroup spared{.weight_decay = 0};
  for (const auto& [name, parameter] : model.named_parameters()) {
    const bool is_spared = parameter.dim() == 1 || name == "cls_token" || name == "pos_embed";
    (is_spared ? spared : decayed).params.push_back(parameter);
  }
  return {decayed, spared};
}

/// A cosine over the whole run, whose start is replaced by a line that rises to meet it.
optim::Schedule deit_schedule(const Settings& settings, int64_t steps) {
  // A share such as 5/300 is not exact, and its error must not add a step.
  const double share = std::ceil(settings.warmup.value_or(0) * static_cast<double>(steps) * (1 - 1e-12));
  const int64_t warmup = settings.warmup_steps.value_or(static_cast<int64_t>(share));
  optim::Schedule cosine = optim::cosine_schedule(steps, settings.final_lr_factor);
  if (warmup == 0) return cosine;
  const optim::Schedule rise = optim::linear_schedule(warmup, settings.warmup_start, cosine(warmup));
  return [=](int64_t step) { return step < warmup ? rise(step) : cosine(step); };
}

}  // namespace

std::unique_ptr<optim::Optimizer> make_optimizer(const nn::ModuleBase& model, const Settings& settings) {
  const optim::ParamGroups groups = decay_groups(model, settings);
  if (settings.optimizer == "sgd") {
    return std::make_unique<optim::SGD>(groups,
                                        optim::SGDOptions{.lr = settings.lr,
                                                          .momentum = settings.momentum,
                                                          .weight_decay = settings.weight_decay,
                                                          .nesterov = settings.nesterov && settings.momentum > 0});
  }
  optim::AdamOptions options = settings.adam;
  options.lr = settings.lr;
  options.weight_decay = settings.weight_decay;
  if (settings.optimizer == "adam") return std::make_unique<optim::Adam>(groups, options);
  return std::make_unique<optim::AdamW>(groups, options);
}

int64_t total_steps(const Settings& settings, int64_t samples) {
  if (settings.batch_size > samples) {
    detail::fail<InputError>("--batch-size: {} is more than the {} training images in {}", settings.batch_size, samples,
                             settings.data);
  }
  if (settings.trainer.steps) return *settings.trainer.steps;
  const int64_t epochs = settings.trainer.epochs.value_or(1);
  if (settings.recipe == "deit") return (epochs * samples + settings.batch_size - 1) / settings.batch_size;
  return epochs * (samples / settings.batch_size);
}

optim::Schedule make_schedule(const Settings& settings, int64_t steps) {
  if (settings.schedule == "deit") return deit_schedule(settings, steps);
  const auto share = static_cast<int64_t>(settings.warmup.value_or(0) * static_cast<double>(steps));
  const int64_t warmup = settings.warmup_steps.value_or(share);
  const int64_t rest = std::max<int64_t>(1, steps - warmup);
  optim::Schedule after = optim::constant_schedule();
  if (settings.schedule == "cosine") after = optim::cosine_schedule(rest, settings.final_lr_factor);
  if (settings.schedule == "linear") after = optim::linear_schedule(rest, 1, settings.final_lr_factor);
  if (settings.schedule == "step") after = optim::step_schedule(settings.decay_every, settings.decay_factor);
  return warmup > 0 ? optim::warmup_schedule(warmup, after) : after;
}

}  // namespace tessera::cli
