#pragma once

#include <filesystem>

#include "dataset.h"

namespace tessera::data {

/// Reads CIFAR-100's binary edition, with its 100 fine labels, from `cifar-100-binary`, the folder that holds it, or
/// the .tar.gz. Throws InputError for anything else.
Splits load_cifar100(const std::filesystem::path& path);

}  // namespace tessera::data
