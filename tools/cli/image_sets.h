#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "data/dataset.h"
#include "tools/cli/settings.h"

namespace tessera::cli {

inline constexpr double usual_holdout = 0.1;

/// What `--data` names. It counts towards no rank's memory, and ranks that are threads share it.
struct ImageSets {
  std::shared_ptr<const data::Dataset> train;  ///< Null or empty if only the test set was asked for.
  std::shared_ptr<const data::Dataset> test;
  int64_t side = 32;
  /// Of a test image; unset where they are not files.
  std::function<std::string(int64_t index)> file_name{};
  std::vector<std::string> warnings{};
};

/// Whether `--data` is a name, not a path.
bool is_named_dataset(const std::string& data);

/// The side that image files are scaled to as they are read.
int64_t stored_side(const Settings& settings);

/// Reads or generates the data; unset if that would take a download. Class folders are labelled by `settings.classes`,
/// if there are any.
std::optional<ImageSets> find_data(const Settings& settings, bool test_only);
/// The same, with any download.
ImageSets load_data(const Settings& settings, bool test_only);

}  // namespace tessera::cli
