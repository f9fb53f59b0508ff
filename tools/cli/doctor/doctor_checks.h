#pragma once

#include <span>
#include <string>

#include "core/device.h"

namespace tessera::cli {

/// The outcome of a check that passed or was skipped.
struct Finding {
  std::string detail;
  bool is_skipped = false;
};

struct Check {
  const char* name;
  /// Throws if the device's result is wrong.
  Finding (*run)(Device device);
  /// Ranks on GPUs are copies of the program, which repeat all that comes before the ranks start. Such a check must
  /// therefore be the first of its process.
  bool needs_new_process = false;
};

/// The same list for every device, so that reading it initialises none.
std::span<const Check> doctor_checks();

}  // namespace tessera::cli
