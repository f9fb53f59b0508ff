#include "core/dispatch/kernel_cache.h"

#include <zlib.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "core/errors/fail.h"
#include "core/io/atomic_file.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

uLong checksum(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// The file holds the whole key, so keys that share a name only displace each other.
std::string file_name(std::string_view key) { return text("{:08x}-{:x}", checksum(key), key.size()); }

std::string seal(std::string_view value) { return text("\n{:08x}", checksum(value)); }

}  // namespace

fs::path user_cache() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  // The XDG specification says to ignore a relative path.
  if (const fs::path root = variable("XDG_CACHE_HOME"); root.is_absolute()) return root / "tessera";
  const fs::path home = variable("HOME");
  return home.empty() ? home : home / ".cache" / "tessera";
}

KernelCache KernelCache::of_user() {
  const fs::path root = user_cache();
  return KernelCache(root.empty() ? root : root / "kernels");
}

std::optional<std::string> KernelCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream read;
  read << std::ifstream(folder_ / file_name(key), std::ios::binary).rdbuf();
  const std::string bytes = std::move(read).str();
  const size_t overhead = key.size() + seal("").size();
  if (bytes.size() < overhead || !bytes.starts_with(key)) return std::nullopt;
  std::string value = bytes.substr(key.size(), bytes.size() - overhead);
  return bytes.ends_with(seal(value)) ? std::optional(std::move(value)) : std::nullopt;
}

void KernelCache::keep(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  try {
    write_file_atomically(folder_ / file_name(key), text("{}{}{}", key, value, seal(value)));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next process does the work again.
  }
}

}  // namespace tessera::detail
