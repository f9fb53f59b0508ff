// The input is a safetensors file. Where it starts with '{', it is a header and its data, and the length is supplied.
#include <optional>

#include "core/error.h"
#include "core/io/safetensors.h"
#include "tests/fuzz/support.h"

using namespace tessera;

namespace {

std::string with_length(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const uint64_t length = input.rfind('}') + 1;
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(input);
}

void read_everything(const detail::SafetensorsReader& reader, uint64_t file_bytes) {
  uint64_t data_bytes = 0;
  for (const detail::SafetensorsEntry& entry : reader.entries()) {
    data_bytes += entry.stored_bytes();
    fuzz::require(data_bytes <= file_bytes, "the tensors fit in the file");
    if (entry.type.name == "U64") continue;  // Its values may be refused.
    const detail::Array whole = reader.read(entry.name);
    fuzz::require(whole.shape() == entry.shape, "a tensor has the header's shape");
    const int64_t first = whole.numel() / 2;
    const detail::Array half = reader.read_range(entry.name, first, whole.numel() - first);
    fuzz::require(std::string_view(whole.data<char>(), whole.nbytes()).ends_with({half.data<char>(), half.nbytes()}),
                  "a range equals that part of the whole");
  }
  const std::string json = detail::format_safetensors_header("", {reader.entries(), reader.metadata()});
  fuzz::require(detail::parse_safetensors_header("", json, data_bytes).metadata == reader.metadata(),
                "a header survives being written and read");
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::filesystem::path path = fuzz::scratch_folder() / "input.safetensors";
  const std::string bytes = with_length({reinterpret_cast<const char*>(data), size});
  fuzz::replace_file(path, bytes);
  std::optional<detail::SafetensorsReader> reader;
  try {
    reader.emplace(path);
  } catch (const InputError&) {
    return 0;
  }
  read_everything(*reader, bytes.size());
  return 0;
}
