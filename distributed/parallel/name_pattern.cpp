#include "distributed/parallel/name_pattern.h"

#include <fnmatch.h>

#include <algorithm>
#include <string>

namespace tessera::detail {

bool matches_pattern(std::string_view pattern, std::string_view path) {
  const auto with_slashes = [](std::string_view dotted) {
    std::string slashed(dotted);
    std::replace(slashed.begin(), slashed.end(), '.', '/');
    return slashed;
  };
  return fnmatch(with_slashes(pattern).c_str(), with_slashes(path).c_str(), FNM_PATHNAME) == 0;
}

}  // namespace tessera::detail
