#pragma once

#include "../../data/loader.h"
#include "../../distributed/parallel.h"
#include "callback.h"
#include "options.h"
#include "task.h"

namespace tessera::train {

struct EvaluateOptions {
  Precision precision = Precision::fp32;
  bool half_weights = false;
  std::optional<int64_t> max_batches{};
};

/// Evaluates the model on the loader's first epoch, in eval mode and with gradients off. It casts the weights as the
/// precision requires, restores each module's mode afterwards, and synchronises with the device once.
Evaluation evaluate(nn::ModuleBase& model, data::DataLoader& loader, const Task& task,
                    const EvaluateOptions& options = {});
/// Evaluates a parallelised model with a sharded loader. Each sample counts once, and every rank gets the result.
Evaluation evaluate(dist::Parallel& parallel, data::DataLoader& loader, const Task& task,
                    const EvaluateOptions& options = {});

}  // namespace tessera::train
