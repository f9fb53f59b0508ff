#include "distributed/launch/held_folders.h"

#include <fcntl.h>

#include <string_view>
#include <utility>

#include "distributed/world.h"

namespace tessera::detail {
namespace {

/// Such a note's value is the number of the attempt that wrote it.
constexpr std::string_view folder_key_prefix = "folder ";

std::string folder_key(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::string(folder_key_prefix) + std::filesystem::absolute(folder, ignored).string();
}

Socket open_folder(const std::filesystem::path& folder) {
  return Socket(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

}  // namespace

void hold_folder(const std::filesystem::path& folder) {
  if (!job_note(folder_key(folder))) add_job_note(folder_key(folder), std::to_string(dist::restart_count()));
}

bool inherits_folder(const std::filesystem::path& folder) {
  const std::optional<std::string> attempt = job_note(folder_key(folder));
  return attempt && std::stoi(*attempt) < dist::restart_count();
}

bool is_held_by_another_job(const std::filesystem::path& folder) {
  if (job_note(folder_key(folder))) return false;
  const Socket opened = open_folder(folder);
  struct flock lock{.l_type = F_WRLCK};
  return opened.is_open() && fcntl(opened.descriptor(), F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// These are record locks, which can be tested without being taken, and do not meet a user's own `flock DIR`.
void FolderLocks::update(const JobNotes& notes) {
  if (const uint32_t version = notes.version(); std::exchange(version_, version) != version) {
    for (const auto& [key, value] : notes.all()) {
      if (key.starts_with(folder_key_prefix)) descriptors_.try_emplace(key.substr(folder_key_prefix.size()));
    }
  }
  for (auto& [folder, opened] : descriptors_) {
    if (opened.is_open()) continue;
    opened = open_folder(folder);
    // Some network file systems have no locks, which is no reason to refuse them.
    struct flock lock{.l_type = F_RDLCK};
    if (opened.is_open()) fcntl(opened.descriptor(), F_SETLK, &lock);
  }
}

}  // namespace tessera::detail
