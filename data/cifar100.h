#pragma once

#include <filesystem>

#include "dataset.h"

namespace tessera::data {

/// Reads the binary version of CIFAR-100, with its 100 fine labels, from `cifar-100-binary`, its parent folder, or the
/// .tar.gz. Throws InputError for any other path.
Splits load_cifar100(const std::filesystem::path& path);

}  // namespace tessera::data
