// The input is a .npy file. Where it starts with '{', it is a header and its data, and the rest is supplied.
#include <cstring>

#include "core/error.h"
#include "data/codecs/npy.h"
#include "tests/fuzz/support.h"

using namespace tessera;

namespace {

std::string with_prefix(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const auto length = static_cast<uint16_t>(input.find('}') + 1);
  return std::string("\x93NUMPY\x01\0", 8).append(reinterpret_cast<const char*>(&length), sizeof length).append(input);
}

detail::Array read_bytes(std::string_view bytes) {
  const auto read = [&](char* buffer, size_t count) {
    fuzz::require(count <= bytes.size(), "nothing is read beyond the end");
    std::memcpy(buffer, bytes.data(), count);
    bytes.remove_prefix(count);
  };
  return detail::read_npy({.bytes = std::ssize(bytes), .read = read});
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  detail::Array array;
  try {
    array = read_bytes(with_prefix({reinterpret_cast<const char*>(data), size}));
  } catch (const InputError&) {
    return 0;
  }
  fuzz::require(array.nbytes() <= 4 * size, "an array is at most four times its file");
  const std::string_view values(array.data<char>(), array.nbytes());
  const detail::Array again = read_bytes(detail::npy_header(array.shape(), array.dtype()).append(values));
  fuzz::require(again.shape() == array.shape() && again.dtype() == array.dtype() &&
                    std::string_view(again.data<char>(), again.nbytes()) == values,
                "an array survives being written and read");
  return 0;
}
