#pragma once

#include <string>
#include <unordered_map>

#include "data/sources/label_table.h"

namespace tessera::detail {

/// Finds the image that a table's cell means: by its name or the end of its path, with or without the extension.
/// Failing that, letter case, the extension and leading zeros, which spreadsheets drop, may differ.
class ImageIndex {
 public:
  static constexpr int64_t none = -1;

  struct Match {
    int64_t image = none;  ///< Counts the wanted images, and then the others.
    int64_t rival = none;  ///< An image that fits as well.
  };

  /// `base` is the table's folder.
  ImageIndex(const TableImages& images, const std::filesystem::path& base);

  Match find(const std::string& cell) const;

 private:
  struct Entry {
    Match match;
    std::pair<bool, int64_t> precedence;  ///< The lower wins: whether the image yields, and then its depth.
  };
  using Entries = std::unordered_map<std::string, Entry>;

  void add(const std::filesystem::path& relative, int64_t image, bool yields);

  Entries exact_;
  Entries loose_;
  std::vector<std::string> subfolders_;  ///< Of `base`, sorted.
};

}  // namespace tessera::detail
