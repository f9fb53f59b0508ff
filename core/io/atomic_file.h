#pragma once

#include <filesystem>
#include <string_view>

namespace tessera::detail {

/// Replaces a file whole or not at all: whatever fails, `path` holds its old contents or all of the new ones.
/// A path that cannot be written is an InputError, and a failure later on, such as a full disk, is an Error.
class AtomicFile {
 public:
  /// The folder must exist. If `path` is a symbolic link to a file, that file is the one replaced.
  explicit AtomicFile(const std::filesystem::path& path);
  /// Discards what was written, unless it was committed.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  /// Flushes to the disk and gives the file its name. Nothing may be written afterwards.
  void commit();

 private:
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

/// Makes renames within a folder survive a power cut, on file systems that can.
void sync_directory(const std::filesystem::path& folder);

}  // namespace tessera::detail
