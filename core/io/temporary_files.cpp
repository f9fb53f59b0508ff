#include "core/io/temporary_files.h"

#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <csignal>
#include <string_view>
#include <system_error>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

constexpr std::string_view temporary_prefix = ".tessera-";
constexpr std::string_view temporary_suffix = ".tmp";

bool is_abandoned(const std::string& name) {
  if (!name.starts_with(temporary_prefix) || !name.ends_with(temporary_suffix)) return false;
  pid_t writer = 0;
  std::from_chars(name.data() + temporary_prefix.size(), name.data() + name.size(), writer);
  return writer > 0 && kill(writer, 0) != 0 && errno == ESRCH;
}

}  // namespace

std::string temporary_file_name(int number) {
  return text("{}{}-{}{}", temporary_prefix, getpid(), number, temporary_suffix);
}

void remove_abandoned_files(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (is_abandoned(entry.path().filename().string())) std::filesystem::remove(entry.path(), ignored);
  }
}

}  // namespace tessera::detail
