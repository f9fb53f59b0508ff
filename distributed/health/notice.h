#pragma once

#include <optional>
#include <string>

#include "distributed/health/call_tracker.h"

namespace tessera::detail {

/// What the monitors of a job tell each other.
struct Notice {
  enum class Kind : uint8_t { status, verdict, letter };

  Kind kind = Kind::status;
  RankStatus status{};
  std::optional<Failure> failure{};  ///< A verdict without one means that all ranks have returned.
  // Of a letter.
  int to = 0;
  std::string subject{};
  std::string bytes{};
};

std::string encode(const Notice& notice);
Notice decode_notice(const std::string& bytes);

}  // namespace tessera::detail
