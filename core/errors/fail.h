#pragma once

#include <fmt/core.h>

#include <string>
#include <type_traits>

#include "core/error.h"

namespace tessera::detail {

/// Lets messages take anything with a `to_string` (shapes, dtypes, devices), and filesystem paths.
template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (!std::is_arithmetic_v<T> && requires { to_string(value); }) {
    return to_string(value);
  } else if constexpr (requires { value.generic_string(); }) {
    return value.string();
  } else {
    return (value);
  }
}

template <class... Args>
using FormatFor = fmt::format_string<decltype(printable(std::declval<const Args&>()))...>;

template <class... Args>
std::string text(FormatFor<Args...> format, const Args&... args) {
  return fmt::format(format, printable(args)...);
}

/// Throws `E`. Messages read "operation: what was found; what was expected, or the fix".
template <class E = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(FormatFor<Args...> format, const Args&... args) {
  throw E(fmt::format(format, printable(args)...));
}

}  // namespace tessera::detail
