#pragma once

#include <optional>

#include "data/sources/folder_listing.h"

namespace tessera::detail {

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
