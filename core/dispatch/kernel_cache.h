#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tessera::detail {

/// `tessera` in the user's cache folder; empty for a user with no home.
std::filesystem::path user_cache();

/// What was slow to find out, such as a compiled kernel or the winner of a timing, in one file for each key. A key
/// holds everything that its value depends on. The cache only saves time: a file that cannot be read or written, or is
/// damaged, counts as absent, and any number of processes may share it.
class KernelCache {
 public:
  /// An empty path keeps nothing.
  explicit KernelCache(std::filesystem::path folder) : folder_(std::move(folder)) {}
  /// `kernels` in the user's cache.
  static KernelCache of_user();

  std::optional<std::string> find(std::string_view key) const;
  void keep(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace tessera::detail
