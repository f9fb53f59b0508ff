#include <fmt/core.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "tests/simulated_gpu/cudart/devices.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

Settings from_environment() {
  Settings read;
  read.seed = number_from("TESSERA_SIMULATED_SEED", 0);
  read.memory_mib = number_from("TESSERA_SIMULATED_MEMORY_MIB", read.memory_mib);
  read.fail_every = number_from("TESSERA_SIMULATED_FAIL_EVERY", read.fail_every);
  read.deadlock_seconds = number_from("TESSERA_SIMULATED_DEADLOCK_SECONDS", read.deadlock_seconds);
  read.only_counts = number_from("TESSERA_SIMULATED_COUNT", 0) != 0;
  if (const char* given = std::getenv("TESSERA_SIMULATED_WAITS")) {
    const std::string_view waits = given;
    if (waits != "never" && waits != "some" && waits != "always") {
      fatal(fmt::format("TESSERA_SIMULATED_WAITS is '{}'; expected never, some or always", waits));
    }
    read.waits = waits == "never" ? Settings::Waits::never : waits == "some" ? read.waits : Settings::Waits::always;
  }
  return read;
}

}  // namespace

int64_t number_from(const char* variable, int64_t otherwise) {
  const char* given = std::getenv(variable);
  if (given == nullptr) return otherwise;
  const std::string_view digits = given;
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end() || value < 0) {
    fatal(fmt::format("{} is '{}'; expected a whole number", variable, digits));
  }
  return value;
}

Settings& settings() {
  static Settings current = from_environment();
  return current;
}

Counts& counts() {
  static Counts current;
  return current;
}

void fatal(const std::string& problem) {
  fmt::print(stderr, "simulated GPU: {}\n", problem);
  std::abort();
}

}  // namespace tessera::test::simulated
