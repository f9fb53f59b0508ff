#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// Recognises the files that people pass by mistake, so that an error can say what to get instead.
namespace tessera::detail {

enum class FileKind : uint8_t { unknown, zip, gzip, pickle, lfs_pointer, html };

/// How much of a file's start `file_kind` looks at.
constexpr size_t file_kind_bytes = 256;

/// Valid binary data can start with a short signature by chance, so ask only about a file that has failed to parse.
FileKind file_kind(std::string_view first_bytes);

/// A phrase to follow "it is", such as "a Git LFS pointer, ...; run `git lfs pull` ...". Empty for `unknown`.
/// `from_python` says what to do about a pickle or a zip archive, which depends on what the caller wanted.
std::string describe(FileKind kind, std::string_view from_python);

}  // namespace tessera::detail
