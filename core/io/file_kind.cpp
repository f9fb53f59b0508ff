#include "core/io/file_kind.h"

#include <algorithm>
#include <cctype>

namespace tessera::detail {
namespace {

bool is_markup(std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  bytes.remove_prefix(std::min(bytes.find_first_not_of(" \t\r\n"), bytes.size()));
  std::string lower(bytes);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  // Object stores send their error pages as XML.
  return lower.starts_with("<!doctype html") || lower.starts_with("<html") || lower.starts_with("<head") ||
         lower.starts_with("<!--") || lower.starts_with("<?xml");
}

}  // namespace

FileKind file_kind(std::string_view first_bytes) {
  const std::string_view bytes = first_bytes.substr(0, file_kind_bytes);
  if (bytes.starts_with("PK\x03\x04")) return FileKind::zip;
  if (bytes.starts_with("\x1f\x8b\x08")) return FileKind::gzip;
  // Pickle protocols 2 to 5 open with the PROTO opcode and their number.
  if (bytes.size() >= 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5) return FileKind::pickle;
  if (bytes.starts_with("version https://git-lfs.github.com/spec/")) return FileKind::lfs_pointer;
  return is_markup(bytes) ? FileKind::html : FileKind::unknown;
}

std::string describe(FileKind kind, std::string_view from_python) {
  switch (kind) {
    case FileKind::zip:
      return "a zip archive, as torch.save and numpy.savez write; " + std::string(from_python);
    case FileKind::pickle:
      return "a Python pickle; " + std::string(from_python);
    case FileKind::gzip:
      return "compressed with gzip; unpack it first";
    case FileKind::lfs_pointer:
      return "a Git LFS pointer, which only names the real file; run `git lfs pull` in its repository";
    case FileKind::html:
      return "an HTML page, saved in place of a download; fetch the file again by its direct link";
    case FileKind::unknown:
      break;
  }
  return {};
}

}  // namespace tessera::detail
