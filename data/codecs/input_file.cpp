#include "data/codecs/input_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "core/errors/fail.h"

namespace tessera::detail {

InputFile open_file(const std::filesystem::path& path) {
  // The size comes first because it is refused for a pipe, which could block on opening.
  std::error_code error;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  std::FILE* opened = error ? nullptr : std::fopen(path.c_str(), "rbe");
  if (opened == nullptr) {
    fail<InputError>("cannot read '{}': {}; it must be a regular file that you may read", path,
                     error ? error.message() : std::generic_category().message(errno));
  }
  const std::shared_ptr<std::FILE> file(opened, [](std::FILE* done) { std::fclose(done); });
  const auto read = [file, path](char* buffer, size_t count) {
    if (std::fread(buffer, 1, count, file.get()) == count) return;
    fail<InputError>("cannot read '{}': {}", path,
                     std::ferror(file.get()) != 0 ? std::generic_category().message(errno) : "it shrank while open");
  };
  return {.name = path.filename().string(), .label = text("'{}'", path), .bytes = bytes, .read = read};
}

std::string read_start(const InputFile& file, int64_t count) {
  std::string bytes(std::min(count, file.bytes), '\0');
  file.read(bytes.data(), bytes.size());
  return bytes;
}

}  // namespace tessera::detail
