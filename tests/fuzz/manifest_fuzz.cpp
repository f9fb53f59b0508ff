// The input is the manifest of the stored checkpoint, whose other files are intact. Run from the repository's root.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/errors/fail.h"
#include "distributed/checkpoint/reader.h"
#include "tests/fuzz/support.h"

using namespace tessera;

namespace {

/// With a right checksum, so that the checks behind it are reached.
std::string sealed(std::string_view input) {
  // Printing is recursive.
  if (std::count(input.begin(), input.end(), '[') + std::count(input.begin(), input.end(), '{') > 500) {
    return std::string(input);
  }
  nlohmann::json root = nlohmann::json::parse(input, nullptr, /*allow_exceptions=*/false);
  if (!root.is_object() || root.erase("crc32") == 0) return std::string(input);
  root["crc32"] = detail::text("{:08x}", detail::checksum_of(root.dump()));
  return root.dump();
}

const std::filesystem::path& checkpoint() {
  static const std::filesystem::path folder = [] {
    std::filesystem::copy("tests/fixtures/checkpoint_v1/step-00000001", fuzz::scratch_folder());
    return fuzz::scratch_folder();
  }();
  return folder;
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz::replace_file(checkpoint() / detail::manifest_name, sealed({reinterpret_cast<const char*>(data), size}));
  try {
    detail::CheckpointReader reader(checkpoint());
    for (const std::string& key : reader.keys_under("")) {
      fuzz::require(reader.read_whole(key).shape() == reader.tensor(key).shape, "a tensor has the manifest's shape");
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
