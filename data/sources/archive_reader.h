#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "data/codecs/input_file.h"

namespace tessera::detail {

/// An archive over these limits is refused, so that a small file cannot keep the reader busy for long.
constexpr int64_t max_archive_bytes = int64_t{1} << 29;  ///< Packed or unpacked.
constexpr int max_archive_entries = 1000;

/// Calls `visit` for each regular file of a tar, tar.gz or zip archive in memory. Nothing is written, and the entries'
/// folders are only ever quoted. Returns false if `bytes` is not an archive, and throws InputError if it is a damaged
/// one.
bool read_archive(std::string_view bytes, const std::string& label, const std::function<void(const InputFile&)>& visit);
/// The same for a file, which is never held in memory whole.
bool read_archive_file(const std::filesystem::path& path, const std::string& label,
                       const std::function<void(const InputFile&)>& visit);

}  // namespace tessera::detail
