#pragma once

#include <optional>

#include "data/sources/folder_listing.h"
#include "data/sources/image_list.h"

namespace tessera::detail {

/// The labelled images of a folder. There is at least one list, and each has the classes that it holds itself.
struct FolderLayout {
  std::optional<ImageList> train;  ///< All the images, if the folder has no splits.
  std::optional<ImageList> test;
  Paths skipped;
  /// Messages for the user about what is left out or looks unintended.
  std::vector<std::string> warnings;
};

/// Decides which subfolders are splits, classes or mere wrappers, and where the labels come from: class folders, a
/// table, or names such as cat.0.jpg. `source` is a folder, or a table that labels the images beside and below it.
/// A folder named in `known_classes` is taken for a class where that is in doubt. Throws InputError if images have no
/// labels, or could be labelled in two ways.
FolderLayout read_layout(const std::filesystem::path& source, const std::vector<std::string>& known_classes = {});

/// Whether `read_layout` takes this file for a table.
bool is_table_file(const std::filesystem::path& path);

}  // namespace tessera::detail
