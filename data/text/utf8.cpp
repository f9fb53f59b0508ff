#include "data/text/utf8.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

namespace tessera::detail {

bool is_utf8(const std::string& bytes) {
  if (std::all_of(bytes.begin(), bytes.end(), [](unsigned char byte) { return byte < 0x80; })) return true;
  using Handler = nlohmann::json::error_handler_t;
  const nlohmann::json text(bytes);
  return text.dump(-1, ' ', false, Handler::ignore) == text.dump(-1, ' ', false, Handler::replace);
}

std::string as_utf8(const std::string& bytes) {
  if (is_utf8(bytes)) return bytes;
  std::string text;
  for (size_t at = 0; at < bytes.size();) {
    const auto first = static_cast<unsigned char>(bytes[at]);
    const std::string character = bytes.substr(at, std::max(1, std::countl_one(first)));
    if (is_utf8(character)) {
      text += character;
      at += character.size();
    } else {
      text += {static_cast<char>(0xC0 + first / 64), static_cast<char>(0x80 + first % 64)};
      ++at;
    }
  }
  return text;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

}  // namespace tessera::detail
