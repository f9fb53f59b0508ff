#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace tessera::detail {

/// A file to read once from its start, on a disk or inside an archive.
struct InputFile {
  std::string name;   ///< Without folders.
  std::string label;  ///< For messages: its quoted path, and the archive's.
  int64_t bytes = 0;
  /// Fills the buffer with the next bytes, or throws InputError.
  std::function<void(char* buffer, size_t count)> read;
};

/// Throws InputError unless `path` is a readable, regular file.
InputFile open_file(const std::filesystem::path& path);

/// Reads the next `count` bytes, or the whole file if it is shorter.
std::string read_start(const InputFile& file, int64_t count);

}  // namespace tessera::detail
