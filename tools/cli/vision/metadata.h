#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/workload.h"

// What is known about saved weights besides their values: their classes, their training data, and the settings that
// transformers and timm save beside them.
namespace tessera::cli::vision {

/// The classes and the training data, so that `eval` can score the weights as `train` did.
Metadata data_metadata(const Settings& settings);

struct TrainingData {
  std::string data;  ///< A value for `--data`. A path is absolute.
  double holdout = 0;
  std::string checksum{};  ///< `ImageSets::checksum`, if it is known.
};

/// Read from the file's metadata. The config.toml of the run around the file is used if the metadata names no data or
/// the data has moved. Unset for weights that `train` did not write, and for older ones that have left their run.
std::optional<TrainingData> training_data(const std::string& weights);

struct SavedClasses {
  /// In the order of the head's rows; empty if they are not known.
  std::vector<std::string> names{};
  /// Whether `train` recorded them, in which case they are spelled as its data spells them.
  bool is_recorded = false;
  std::string warning{};
};

/// Empty if none are recorded. `file` is only for messages.
std::vector<std::string> recorded_classes(const Metadata& metadata, const std::string& file);
/// From the metadata of `--weights` or `--init`, or else from `id2label` in a config.json beside them.
SavedClasses saved_classes(const Settings& settings, const std::string& weights);

/// Older runs recorded U+FFFD for bytes that are not UTF-8. This restores such a name from the entry of `names` whose
/// other letters are the same.
std::vector<std::string> with_lost_letters(std::vector<std::string> saved, const std::vector<std::string>& names);

/// The settings that no tensor's shape shows, from the config.json and preprocessor_config.json beside `weights_file`.
/// Those in `given` are left out, and weights that `train` wrote have none. Throws InputError for an activation that
/// the ViT lacks.
Values published_values(const std::filesystem::path& weights_file, const Values& given);

/// Throws InputError for a file over 16 MiB.
std::string read_names_file(const std::filesystem::path& path);

}  // namespace tessera::cli::vision
