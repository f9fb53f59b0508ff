#pragma once

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

namespace tessera::detail {

/// What a folder holds, without what file managers, archivers and notebooks leave behind.
inline std::vector<std::filesystem::directory_entry> visible_entries(const std::filesystem::path& folder,
                                                                     std::error_code& error) {
  std::vector<std::filesystem::directory_entry> entries;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with('.') && name != "__MACOSX" && name != "@eaDir") entries.push_back(*entry);
  }
  return entries;
}

}  // namespace tessera::detail
