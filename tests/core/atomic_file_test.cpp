#include "core/io/atomic_file.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <iterator>
#include <string>

#include "tests/support/test.h"

namespace tessera::detail::atomic_file_test {
namespace {

namespace fs = std::filesystem;

/// Makes writes past a size fail part-way, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : previous_handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &previous_);
    const rlimit limit{bytes, previous_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &previous_);
    std::signal(SIGXFSZ, previous_handler_);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;

 private:
  void (*previous_handler_)(int);
  rlimit previous_{};
};

TEST_CASE("an atomic file replaces the old one whole or not at all") {
  const test::TempDir folder;
  const fs::path path = folder.path() / "weights";
  test::write_file(path, "old");

  SECTION("committed") {
    const fs::perms private_file = fs::perms::owner_read | fs::perms::owner_write;
    fs::permissions(path, private_file);
    AtomicFile file(path);
    file.write("ne");
    file.write("w");
    CHECK(test::read_file(path) == "old");
    file.commit();
    CHECK(test::read_file(path) == "new");
    CHECK(fs::status(path).permissions() == private_file);
  }
  SECTION("abandoned") {
    AtomicFile(path).write("new");
    CHECK(test::read_file(path) == "old");
  }
  SECTION("two writers at once") {
    AtomicFile first(path);
    first.write("first");
    write_file_atomically(path, "second");
    first.commit();
    CHECK(test::read_file(path) == "first");
  }
  SECTION("out of space") {
    const auto overfill = [&] {
      const FileSizeLimit limit(1000);
      write_file_atomically(path, std::string(5000, 'x'));
    };
    REQUIRE_ERROR(overfill(), path.string(), "unchanged", "free some space");
    CHECK(test::read_file(path) == "old");
  }
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("an atomic file writes through a link, and replaces nothing but files") {
  const test::TempDir folder;
  test::write_file(folder.path() / "target", "old");
  fs::create_symlink("target", folder.path() / "link");
  write_file_atomically(folder.path() / "link", "new");
  CHECK(fs::is_symlink(folder.path() / "link"));
  CHECK(test::read_file(folder.path() / "target") == "new");

  const fs::path pipe = folder.path() / "pipe";
  REQUIRE(mkfifo(pipe.c_str(), 0600) == 0);
  REQUIRE_INPUT_ERROR(write_file_atomically(pipe, "x"), "pipe", "name of a file");
  REQUIRE_INPUT_ERROR(write_file_atomically(folder.path(), "x"), "folder");
  REQUIRE_INPUT_ERROR(write_file_atomically(folder.path() / "absent" / "file", "x"), "absent/file", "No such file");
}

}  // namespace
}  // namespace tessera::detail::atomic_file_test
