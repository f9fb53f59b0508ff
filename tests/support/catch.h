#pragma once

// Catch2 2.13 and 3.x, under the names of 3.x.

#include <string>

#if TESSERA_CATCH_MAJOR == 2
#include <catch2/catch.hpp>

// NOLINTBEGIN(readability-identifier-naming): these names are Catch2's.
namespace Catch {
using Detail::Approx;
namespace Matchers {
inline auto ContainsSubstring(const std::string& text) { return Contains(text); }
}  // namespace Matchers
}  // namespace Catch
// NOLINTEND(readability-identifier-naming)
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
