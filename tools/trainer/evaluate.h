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

/// Scores the model on the loader's first epoch, in eval mode and with no gradients. It gives the weights the type that
/// the precision asks for, puts each module's mode back afterwards, and waits for the device once.
Evaluation evaluate(nn::ModuleBase& model, data::DataLoader& loader, const Task& task,
                    const EvaluateOptions& options = {});
/// The same for a model that is spread over ranks, with a sharded loader. Every sample counts once, on every rank.
Evaluation evaluate(dist::Parallel& parallel, data::DataLoader& loader, const Task& task,
                    const EvaluateOptions& options = {});

}  // namespace tessera::train
