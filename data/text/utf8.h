#pragma once

#include <string>
#include <string_view>

namespace tessera::detail {

bool is_utf8(const std::string& bytes);

/// File names are bytes, while JSON, TOML and HTML hold only Unicode. A byte that is not UTF-8 becomes the character
/// of the same number, as in Latin-1, so that different names stay different.
std::string as_utf8(const std::string& bytes);

/// Only ASCII letters change.
std::string lower_case(std::string_view text);

}  // namespace tessera::detail
