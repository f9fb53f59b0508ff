#pragma once

#include "autograd/serialize.h"
#include "tools/cli/options/option.h"

// The settings that travel with saved weights.
namespace tessera::cli {

/// What weights were trained on.
struct TrainingData {
  std::string data;  ///< As `--data`; a path is absolute.
  double holdout = 0;
  std::string checksum{};  ///< `ImageSets::checksum`, if it is known.
};

/// From the file's metadata, or else from the config.toml of the run that it lies in, which also wins if the data has
/// moved. Unset for weights that `train` did not write, and for older ones that have left their run.
std::optional<TrainingData> training_data(const std::string& weights);

/// What a weights file records so that `eval` scores it as `train` did.
Metadata weights_metadata(Settings settings);
/// Empty if none are recorded. `file` is for messages.
std::vector<std::string> recorded_classes(const Metadata& metadata, const std::string& file);
bool has_same_classes(const Metadata& recorded, const Settings& settings);
/// What `--init` records of its network and of the images that it takes, unless `--model` names another.
Values inherited_values(const Settings& settings);
/// Fills in the fields of `options`, which belong to `settings`: from the model's defaults, then what `--weights`
/// records, the classes included, and then the flags.
void resolve_saved_settings(const char* command, const Options& options, const Values& flags, Settings& settings);

}  // namespace tessera::cli
