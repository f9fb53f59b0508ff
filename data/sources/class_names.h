#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::detail {

constexpr int64_t no_class = -1;

/// The index of each of `names` in `known`, or `no_class`; no index is given twice. A name that is not there as it
/// is spelled may differ in letter case and in spaces, hyphens and underscores, provided that only one class then
/// matches.
std::vector<int64_t> match_classes(const std::vector<std::string>& names, const std::vector<std::string>& known);

/// The first few and the last, as in "ant, bee, cat, ..., yak".
std::string some_names(const std::vector<std::string>& names);

}  // namespace tessera::detail
