#pragma once

#include <string>
#include <vector>

#include "tools/cli/options/option.h"

namespace tessera::cli {

struct Arguments {
  Values flags;
  std::vector<std::string> operands;
};

/// Sorts the words after `tessera COMMAND`. Throws InputError for an unknown flag or one that lacks its value.
Arguments parse_flags(const std::string& command, const Options& options, const std::vector<std::string>& words);

}  // namespace tessera::cli
