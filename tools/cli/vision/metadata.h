#pragma once

#include <filesystem>

#include "tools/cli/options/settings.h"

// The names of the classes that saved weights tell apart.
namespace tessera::cli {

struct SavedClasses {
  /// In the order of the head's rows; empty if they are not known.
  std::vector<std::string> names{};
  /// By `train`, and so spelled as its data spells them.
  bool is_recorded = false;
  std::string warning{};
};

/// From the weights' metadata, or else from `id2label` in a config.json beside them, as `transformers` writes it.
SavedClasses saved_classes(const Settings& settings, const std::string& weights);

/// Older runs recorded U+FFFD for bytes that are not UTF-8. Such a name is restored from the one of `names` that
/// has the same other letters.
std::vector<std::string> with_lost_letters(std::vector<std::string> saved, const std::vector<std::string>& names);

/// For each of the data's classes, its row in the head of `--init`, which has as many; empty if they are in order.
/// Classes of the same name match, and the others take the remaining rows in order, with a warning if `speaks`.
std::vector<int64_t> initial_head_rows(const Settings& settings, bool speaks);

/// Throws InputError for a file over 16 MiB.
std::string read_names_file(const std::filesystem::path& path);

}  // namespace tessera::cli
