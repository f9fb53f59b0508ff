#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

// The record of work that left its usual fast path. Like the plans that it reports on, it belongs to the process, and
// any thread may use it.
namespace tessera::detail {

struct Launch;

struct Fallback {
  std::string operation;
  std::string problem;  ///< The arguments, such as "bf16 [8, 64], bf16 [64, 10]".
  std::string reason;   ///< Why, and what runs instead.
  /// The library still does the work, by a slower route. If that fails too, another entry says so.
  bool is_detour = false;

  bool operator==(const Fallback&) const = default;
};

/// Each pair of operation and reason keeps this many problems, and then one entry that stands for all the others.
/// Ever-changing shapes therefore cannot hide another cause.
inline constexpr size_t problems_per_fallback = 16;
/// The size of the whole record.
inline constexpr size_t fallback_limit = 1024;

/// Does nothing if the same fallback has been noted before.
void note_fallback(std::string_view operation, std::string_view problem, std::string_view reason);
/// The problem is the dtypes and shapes of the inputs. A repeat formats nothing, so every launch may call this.
void note_fallback(const Launch& work, std::string_view reason);
/// Likewise, for an entry that `is_detour`.
void note_detour(const Launch& work, std::string_view reason);

/// In the order in which they first happened.
std::vector<Fallback> fallbacks();

}  // namespace tessera::detail
