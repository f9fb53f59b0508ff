// The input is an .npz file.
#include <set>

#include "core/error.h"
#include "data/codecs/npz.h"
#include "tests/fuzz/support.h"

using namespace tessera;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr int64_t max_bytes = 1 << 20;
  const std::filesystem::path path = fuzz::scratch_folder() / "input.npz";
  fuzz::replace_file(path, {reinterpret_cast<const char*>(data), size});
  // The fixture that holds objects is read further when its other arrays are chosen.
  for (const std::vector<std::string>& names : {std::vector<std::string>(), {"empty", "mask"}}) {
    std::set<std::string> seen;
    size_t bytes = 0;
    try {
      detail::read_npz(path, names, max_bytes, [&](const std::string& name, const detail::Array& values) {
        fuzz::require(seen.insert(name).second, "no name comes twice");
        bytes += values.nbytes();
        fuzz::require(bytes <= 4 * max_bytes, "the limit holds, but for widening");
      });
    } catch (const InputError&) {
      continue;
    }
    fuzz::require(names.empty() || seen == std::set(names.begin(), names.end()), "the chosen arrays are read");
  }
  return 0;
}
