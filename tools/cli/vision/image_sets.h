#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "data/dataset.h"
#include "data/sources/folder_layout.h"
#include "tools/cli/options/settings.h"

namespace tessera::cli::vision {

inline constexpr double usual_holdout = 0.1;

/// What `--data` names. It counts towards no rank's memory, and ranks that are threads share it.
struct ImageSets {
  std::shared_ptr<const data::Dataset> train;  ///< Null or empty if only the test set was asked for.
  std::shared_ptr<const data::Dataset> test;
  int64_t side = 32;
  /// The name of a test image's file. Unset if the images are not files.
  std::function<std::string(int64_t index)> file_name{};
  std::vector<std::string> warnings{};
  /// Lets `eval` recognise the training files even after they have moved. Empty if the images are not files.
  std::string checksum{};
  std::string test_name{};  ///< Set by `load_test_set`.

  bool are_files() const { return file_name != nullptr; }
};

/// The side that image files are scaled to as they are read.
int64_t stored_side(const Settings& settings);

/// Whether `--data` names image files, in a folder or through a table, and no copy of CIFAR.
bool names_image_files(const std::string& data);

/// Moves `share` of the training list to the test list. Each class gives its part, chosen by a checksum of the names,
/// so that adding a file moves few others across. Stored runs rely on exactly this choice.
void hold_out(detail::FolderLayout& layout, double share);
std::string checksum_of(const detail::ImageList& list);

/// The datasets of a layout that has a test list, with the training list's classes if there is one.
ImageSets open_layout(detail::FolderLayout layout, const Settings& settings, bool test_only);

/// Reads or generates the data; unset if that would take a download.
std::optional<ImageSets> find_data(const Settings& settings, bool test_only);
/// The same, but downloads the data if it must.
ImageSets load_data(const Settings& settings, bool test_only);

}  // namespace tessera::cli::vision
