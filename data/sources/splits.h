#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "data/sources/folder_listing.h"

// Recognises a dataset's training and test splits by the names of its folders and tables.
namespace tessera::detail {

enum class Split : uint8_t { none, train, test, unlabelled };

/// What the name of a folder or a table says about its part in a dataset, as "seg_train" and "valLabels" do.
struct SplitName {
  Split split = Split::none;
  /// Among several test sets, the one of lowest rank is used.
  int rank = 0;
  /// The name's other words, without fillers such as "set". The splits of one dataset share them.
  std::string rest{};
  /// The whole name is train, training, val, valid, validation, test or testing, in any letter case.
  bool is_standard = false;
};

SplitName split_name(const std::string& name);

/// Subfolders that are the parts of a dataset, not its classes.
struct FolderSplits {
  std::filesystem::path train;  ///< Empty if there is none.
  Paths tests{};                ///< The first that has labels is the test set.
  Paths others{};               ///< Image folders that are neither.
};

/// Unset where the subfolders are classes. A name alone does not decide, as a train is also a vehicle: a split has a
/// counterpart beside it, or classes inside it. Throws InputError where both readings are likely.
std::optional<FolderSplits> find_splits(const FolderListing& folder, bool has_tables);

}  // namespace tessera::detail
