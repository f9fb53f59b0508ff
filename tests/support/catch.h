#pragma once

// Catch2 2.13 and 3.x, under the names of 3.x.

#include <string>

#if TESSERA_CATCH_MAJOR == 2
#include <catch2/catch.hpp>

namespace Catch {  // NOLINT(readability-identifier-naming)
using Detail::Approx;
namespace Matchers {  // NOLINT(readability-identifier-naming)
inline auto ContainsSubstring(const std::string& text) {
  return Contains(text);
}  // NOLINT(readability-identifier-naming)
}  // namespace Matchers
}  // namespace Catch
#else
#include <catch2/catch_all.hpp>

#undef SKIP
using Catch::Approx;
#endif

namespace tessera::test {

/// Ends the running case, which then counts as skipped unless a check in it has failed.
[[noreturn]] void skip(const std::string& reason);

}  // namespace tessera::test

#define SKIP(...) ::tessera::test::skip((::Catch::ReusableStringStream() << __VA_ARGS__).str())
