#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "core/dispatch/kernel_cache.h"
#include "core/errors/fail.h"
#include "core/io/atomic_file.h"
#include "data/sources/archive_reader.h"
#include "data/sources/cifar_batches.h"
#include "data/sources/cifar_source.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;
using data::UnavailableError;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Each batch file is written atomically, so an interrupted unpacking leaves missing files and not damaged ones.
bool is_unpacked_in(const fs::path& cache) {
  return std::all_of(cifar_batch_names.begin(), cifar_batch_names.end(), [&](std::string_view name) {
    std::error_code ignored;
    return fs::exists(cache / cifar_folder_name / name, ignored);
  });
}

/// Lets one process download while others wait. It only saves work: where a file system has no locks, all of them
/// download, and write the same bytes atomically.
class CacheLock {
 public:
  explicit CacheLock(const fs::path& cache) {
    std::error_code error;
    fs::create_directories(cache / cifar_folder_name, error);
    if (!error) descriptor_ = open((cache / "cifar10.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ >= 0) return;
    fail<UnavailableError>("the cache cannot be written ({}), so set XDG_CACHE_HOME to a folder that can",
                           error ? error.message() : std::generic_category().message(errno));
  }
  ~CacheLock() { close(descriptor_); }
  CacheLock(const CacheLock&) = delete;
  CacheLock& operator=(const CacheLock&) = delete;

  /// False while someone else holds it.
  bool try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

 private:
  int descriptor_ = -1;
};

RemoteFile through_mirror(RemoteFile archive) {
  const std::string mirror = variable("TESSERA_MIRROR");
  if (mirror.ends_with(".tar.gz")) {
    archive.url = mirror;
  } else if (!mirror.empty()) {
    archive.url = text("{}{}{}", mirror, mirror.ends_with('/') ? "" : "/", cifar_archive_name);
  }
  return archive;
}

/// Keeps the batches and not the archive, because they load twenty times faster.
void fill_cache(const fs::path& cache, const RemoteFile& archive, const data::DownloadProgress& progress) {
  if (const std::string offline = variable("TESSERA_OFFLINE"); !offline.empty() && offline != "0") {
    fail<UnavailableError>("TESSERA_OFFLINE={} forbids downloading it", offline);
  }
  if (cache.empty()) fail<UnavailableError>("neither HOME nor XDG_CACHE_HOME gives a place to download it to");

  const CacheLock lock(cache);
  while (!lock.try_lock()) {
    if (progress) progress(0, archive.bytes);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  if (is_unpacked_in(cache)) return;
  read_archive(download(through_mirror(archive), progress), "the download", [&](const InputFile& entry) {
    if (!is_cifar_batch(entry.name)) return;
    write_file_atomically(cache / cifar_folder_name / entry.name, read_start(entry, entry.bytes));
  });
}

data::Splits load_cached(const fs::path& path, const data::Cifar10Options& options) {
  try {
    return data::load_cifar10(path, options);
  } catch (const InputError& error) {
    fail<InputError>("{}, or delete '{}' to have it downloaded again", error.what(), path);
  }
}

}  // namespace

std::optional<data::Splits> find_cifar10(const data::Cifar10Options& options) {
  if (const auto found = locate_cifar10(variable("TESSERA_DATA"))) return data::load_cifar10(*found, options);
  const fs::path cache = user_cache();
  if (cache.empty()) return {};
  if (is_unpacked_in(cache)) return load_cached(cache / cifar_folder_name, options);
  if (const auto by_hand = locate_cifar10(cache / cifar_archive_name)) return load_cached(*by_hand, options);
  return {};
}

data::Splits find_or_download_cifar10(const RemoteFile& archive, const data::Cifar10Options& options) {
  if (std::optional<data::Splits> found = find_cifar10(options)) return *found;
  const fs::path cache = user_cache();
  try {
    fill_cache(cache, archive, options.progress);
  } catch (const UnavailableError& error) {
    const auto shown = [](const fs::path& path) { return path.empty() ? "unset" : text("'{}'", path); };
    fail<UnavailableError>(
        "cifar10: the binary edition is not in TESSERA_DATA ({}) or the cache ({}), and {}; get {} and set "
        "TESSERA_DATA to its folder, or set TESSERA_MIRROR to a site that has it",
        shown(variable("TESSERA_DATA")), shown(cache), error.what(), archive.url);
  }
  return load_cached(cache / cifar_folder_name, options);
}

}  // namespace tessera::detail
