#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "../core/error.h"
#include "dataset.h"

namespace tessera::data {

/// Hears of a download several times a second, and when it is complete. It may throw to cancel.
using DownloadProgress = std::function<void(int64_t received_bytes, int64_t total_bytes)>;

/// A dataset is not on this machine and could not be downloaded.
class UnavailableError : public InputError {
 public:
  using InputError::InputError;
};

struct Cifar10Options {
  bool test_only = false;  ///< Leaves `train` empty, and needs no training files.
  DownloadProgress progress{};
};

/// Reads CIFAR-10's binary edition from `cifar-10-batches-bin`, the folder that holds it, or the .tar.gz.
/// Throws InputError for anything else.
Splits load_cifar10(const std::filesystem::path& path, const Cifar10Options& options = {});

/// Looks in TESSERA_DATA, then in the user's cache, and then downloads into that cache. TESSERA_OFFLINE=1 forbids the
/// download, and TESSERA_MIRROR replaces its source. Throws UnavailableError if all of that fails.
Splits cifar10(const Cifar10Options& options = {});

}  // namespace tessera::data
