#include "core/io/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>
#include <utility>

#include "core/errors/fail.h"
#include "core/io/temporary_files.h"

namespace tessera::detail {
namespace {

bool is_out_of_space(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

}  // namespace

AtomicFile::AtomicFile(const std::filesystem::path& path) : path_(path) {
  struct stat existing{};
  const bool replaces = stat(path.c_str(), &existing) == 0;
  // Renaming over a device or a pipe would destroy it.
  if (!path.has_filename() || (replaces && !S_ISREG(existing.st_mode))) {
    fail<InputError>("cannot write '{}': it is a folder or a device; give the name of a file", path);
  }
  if (replaces && std::filesystem::is_symlink(path)) path_ = std::filesystem::canonical(path);

  // Exclusive creation keeps writers apart, on this host or on others that share the folder.
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    temporary_ = path_.parent_path() / temporary_file_name(attempt);
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ >= 0 || errno == EEXIST) continue;
    if (is_out_of_space(errno)) fail_with_errno();
    fail<InputError>("cannot write '{}': {}; choose a folder that exists and is writable", path,
                     std::generic_category().message(errno));
  }
  if (replaces) fchmod(descriptor_, existing.st_mode & ACCESSPERMS);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<size_t>(written));
    } else if (errno != EINTR) {
      fail_with_errno();
    }
  }
}

void AtomicFile::commit() {
  // Network file systems report a full disk as late as fsync or close.
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) fail_with_errno();
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail_with_errno();
  temporary_.clear();
  sync_directory(path_.parent_path());
}

void AtomicFile::fail_with_errno() const {
  const int error = errno;
  fail("cannot write '{}': {}; any earlier file of that name is unchanged{}", path_,
       std::generic_category().message(error),
       is_out_of_space(error) ? "; free some space or choose another disk" : "");
}

void write_file_atomically(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void sync_directory(const std::filesystem::path& folder) {
  const int descriptor = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

}  // namespace tessera::detail
