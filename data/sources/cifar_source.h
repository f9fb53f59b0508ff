#pragma once

#include <filesystem>
#include <optional>

#include "data/cifar10.h"
#include "data/sources/download.h"

namespace tessera::detail {

RemoteFile published_cifar10();

/// The folder of batches or the archive that `path` is or holds, whole or not.
std::optional<std::filesystem::path> locate_cifar10(const std::filesystem::path& path);

/// The same for CIFAR-100, in any edition.
std::optional<std::filesystem::path> locate_cifar100(const std::filesystem::path& path);

/// `data::cifar10`, but unset where that would download.
std::optional<data::Splits> find_cifar10(const data::Cifar10Options& options);
/// `data::cifar10`, with `archive` as the file to download.
data::Splits find_or_download_cifar10(const RemoteFile& archive, const data::Cifar10Options& options);

}  // namespace tessera::detail
