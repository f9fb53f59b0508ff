#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tessera::test {

/// The root of the repository.
std::filesystem::path source_dir();
/// The folder that holds the `tessera` program and the examples.
std::filesystem::path binary_dir();

/// An empty folder, removed with its contents at the end of the scope.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace tessera::test
