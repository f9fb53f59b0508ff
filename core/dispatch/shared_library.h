#pragma once

#include <string>

namespace tessera::detail {

/// Loads `file` for good and finds `symbol` in it. A bare file name is looked up beside libtessera. Returns null and
/// sets `why_not` on failure.
void* load_symbol(const std::string& file, const char* symbol, std::string& why_not);

}  // namespace tessera::detail
