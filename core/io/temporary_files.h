#pragma once

#include <filesystem>
#include <string>

// The hidden files that an AtomicFile writes before it gives them their names.
namespace tessera::detail {

/// The `number`th name that this process may use.
std::string temporary_file_name(int number);

/// Removes those of processes that no longer exist. It knows only this host's processes, so the caller must hold the
/// folder's lock.
void remove_abandoned_files(const std::filesystem::path& folder);

}  // namespace tessera::detail
