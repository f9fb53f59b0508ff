#include "tests/fuzz/support.h"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <stdexcept>

#include "core/dispatch/host_backend.h"
#include "core/dispatch/launch.h"
#include "core/settings.h"

namespace tessera::fuzz {

const std::filesystem::path& scratch_folder() {
  static const std::filesystem::path& folder = *new std::filesystem::path([] {
    std::string name = std::filesystem::temp_directory_path() / "tessera-fuzz-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "a scratch folder can be made");
    std::atexit([] { std::filesystem::remove_all(scratch_folder()); });
    return name;
  }());
  return folder;
}

void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::remove(path);  // Some file systems flush a file that is truncated and rewritten.
  require(static_cast<bool>(std::ofstream(path, std::ios::binary) << bytes << std::flush), "a file can be written");
}

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

}  // namespace tessera::fuzz

// These stand in for the CPU backend, whose kernels take minutes to compile with sanitizers.

int tessera::get_num_threads() { return 1; }

namespace tessera::detail {
namespace {

class MemoryOnlyBackend final : public HostBackend {
 public:
  void* allocate(int /*device*/, size_t bytes) override { return std::aligned_alloc(512, bytes); }
  void free(int /*device*/, void* data) noexcept override { std::free(data); }
  std::vector<std::pair<std::string, std::string>> describe() override { return {}; }
  bool supports(const Launch& /*work*/) override { return true; }
  /// The only kernel that a reader launches fills a new array with zeros.
  void run(const Launch& work) override {
    work.op.for_each_output([](const Array& out) { std::memset(out.data(), 0, out.nbytes()); });
  }
};

}  // namespace

Backend& backend_for(Device /*device*/) {
  static auto* const backend = new MemoryOnlyBackend;
  return *backend;
}

}  // namespace tessera::detail
