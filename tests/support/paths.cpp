#include "tests/support/paths.h"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace tessera::test {

std::filesystem::path source_dir() {
  // A GPU bundle is laid out as a checkout is, and can lie anywhere.
  const std::filesystem::path above = binary_dir().parent_path().parent_path();
  return std::filesystem::exists(above / "bundle.json") ? above : TESSERA_SOURCE_DIR;
}

std::filesystem::path binary_dir() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

TempDir::TempDir() {
  std::string name = std::filesystem::temp_directory_path() / "tessera-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes << std::flush)) throw std::runtime_error("cannot write " + path.string());
}

}  // namespace tessera::test
