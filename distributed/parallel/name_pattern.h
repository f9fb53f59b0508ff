#pragma once

#include <string_view>

namespace tessera::detail {

/// Whether a dotted path fits a pattern, in which `*` stands for any run of characters within one part.
bool matches_pattern(std::string_view pattern, std::string_view path);

}  // namespace tessera::detail
