#pragma once

#include "tools/cli/options/option.h"
#include "tools/cli/run/earlier_run.h"

namespace tessera::cli {

struct TrainSources {
  Values given;             ///< By the user, in flags or a configuration file.
  std::string config_text;  ///< Of `--config`.
  EarlierRun earlier;
  /// What the resumed run has in place of a default, as "--lr 0.1".
  std::vector<std::string> kept;
  /// Whether the batch size is a default that its workload lets follow the data.
  bool may_change_batch = false;
};

/// Fills in the fields of `options`, which belong to `settings`: from the recipe, then `--init`, then the run that is
/// resumed, then the configuration file, then the flags.
TrainSources resolve_train_settings(const Options& options, const Values& flags, Settings& settings);

}  // namespace tessera::cli
