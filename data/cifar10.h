#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "../core/error.h"
#include "dataset.h"

namespace tessera::data {

/// Called several times a second during a download, and once at the end. It may throw to cancel the download.
using DownloadProgress = std::function<void(int64_t received_bytes, int64_t total_bytes)>;

/// Thrown when a dataset is not on this machine and could not be downloaded.
class UnavailableError : public InputError {
 public:
  using InputError::InputError;
};

struct Cifar10Options {
  bool test_only = false;  ///< Leaves `train` empty, and needs no training files.
  DownloadProgress progress{};
};

/// Reads the binary version of CIFAR-10 from `cifar-10-batches-bin`, its parent folder, or the .tar.gz. Throws
/// InputError for any other path.
Splits load_cifar10(const std::filesystem::path& path, const Cifar10Options& options = {});

/// Loads CIFAR-10 from TESSERA_DATA or the user's cache, or else downloads it into the cache. TESSERA_OFFLINE=1 forbids
/// the download, and TESSERA_MIRROR changes its source. Throws UnavailableError if all of that fails.
Splits cifar10(const Cifar10Options& options = {});

}  // namespace tessera::data
