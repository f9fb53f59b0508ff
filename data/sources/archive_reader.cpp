#include "data/sources/archive_reader.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <memory>
#include <new>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

[[noreturn]] void fail_damaged(archive* reader, const std::string& label) {
  const char* reason = archive_error_string(reader);
  fail<InputError>("cannot read {}: the archive is truncated or damaged ({}); download it again", label,
                   reason != nullptr ? reason : "it ends early");
}

/// Names are the archive's text, which must not reach a terminal as control codes.
std::string path_in_archive(archive_entry* entry) {
  const char* stored = archive_entry_pathname(entry);
  std::string path = stored != nullptr ? stored : "";
  std::replace_if(path.begin(), path.end(), [](unsigned char letter) { return letter < ' '; }, '?');
  return path;
}

bool read_entries(const std::function<int(archive*)>& open, const std::string& label,
                  const std::function<void(const InputFile&)>& visit) {
  const std::unique_ptr<archive, int (*)(archive*)> owner(archive_read_new(), archive_read_free);
  archive* reader = owner.get();
  if (reader == nullptr) throw std::bad_alloc();
  archive_read_support_filter_gzip(reader);
  archive_read_support_format_tar(reader);
  archive_read_support_format_zip(reader);
  if (open(reader) != ARCHIVE_OK) return false;

  const auto read = [&](char* buffer, size_t count) {
    for (size_t done = 0; done < count;) {
      const la_ssize_t received = archive_read_data(reader, buffer + done, count - done);
      if (received <= 0) fail_damaged(reader, label);
      done += received;
    }
  };

  int64_t bytes_left = max_archive_bytes;
  for (int entries = 1;; ++entries) {
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(reader, &entry);
    if (status == ARCHIVE_EOF) return true;
    // A warning means a name that the locale cannot show.
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) fail_damaged(reader, label);
    const int64_t size = archive_entry_size(entry);
    if (entries > max_archive_entries || size < 0 || size > bytes_left) {
      fail<InputError>("cannot read {}: it holds more than {} files or {} MiB; unpack it and pass the dataset's folder",
                       label, max_archive_entries, max_archive_bytes >> 20);
    }
    bytes_left -= size;
    if (archive_entry_filetype(entry) != AE_IFREG) continue;
    const std::string path = path_in_archive(entry);
    visit({.name = path.substr(path.find_last_of("/\\") + 1),
           .label = text("'{}' in {}", path, label),
           .bytes = size,
           .read = read});
  }
}

}  // namespace

bool read_archive(std::string_view bytes, const std::string& label,
                  const std::function<void(const InputFile&)>& visit) {
  return read_entries([&](archive* reader) { return archive_read_open_memory(reader, bytes.data(), bytes.size()); },
                      label, visit);
}

bool read_archive_file(const std::filesystem::path& path, const std::string& label,
                       const std::function<void(const InputFile&)>& visit) {
  constexpr size_t block_bytes = size_t{1} << 16U;
  return read_entries([&](archive* reader) { return archive_read_open_filename(reader, path.c_str(), block_bytes); },
                      label, visit);
}

}  // namespace tessera::detail
