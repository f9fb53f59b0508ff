#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "data/cifar10.h"

namespace tessera::detail {

/// A published file.
struct RemoteFile {
  std::string url;
  int64_t bytes = 0;
  std::string sha256;      ///< In lower-case hexadecimal.
  int stall_seconds = 20;  ///< How long to wait for a connection, or for data.
};

/// Returns exactly the published bytes. Throws data::UnavailableError, or whatever `progress` throws.
std::string download(const RemoteFile& file, const data::DownloadProgress& progress);

std::string sha256_of(std::string_view bytes);

}  // namespace tessera::detail
