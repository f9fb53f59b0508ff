#pragma once

// What every test file includes.

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>

#include "core/device.h"
#include "core/error.h"
#include "tests/support/catch.h"
#include "tests/support/paths.h"

namespace tessera::test {

/// The device under test: the CPU, or the GPU under `--device cuda`. Cases that use it carry the tag `[device]`.
Device device();

/// The folder named by TESSERA_DATA, which holds `cifar-10-batches-bin`. Skips the case where there is none, so
/// call it outside an assertion: Catch2 2.13 fails an assertion that is left half-way.
std::filesystem::path data_dir();

/// Fails at `where` unless there is a message and it holds all of `parts`.
void require_message(const std::optional<std::string>& message, std::initializer_list<std::string> parts,
                     const char* expression, Catch::SourceLineInfo where);

/// Fails at `where` with `problem`, or counts a passed assertion if that is empty.
void require_no_problem(const std::string& problem, Catch::SourceLineInfo where);

}  // namespace tessera::test

namespace test = tessera::test;

/// Requires that `expression` throws a `Type` whose message holds each of the strings that follow.
#define REQUIRE_ERROR_AS(Type, expression, ...)                                                            \
  do {                                                                                                     \
    std::optional<std::string> thrown_message;                                                             \
    try {                                                                                                  \
      static_cast<void>(expression);                                                                       \
    } catch (const Type& thrown_error) {                                                                   \
      thrown_message = thrown_error.what();                                                                \
    }                                                                                                      \
    ::tessera::test::require_message(thrown_message, {__VA_ARGS__}, #expression, CATCH_INTERNAL_LINEINFO); \
  } while (false)

#define REQUIRE_ERROR(expression, ...) REQUIRE_ERROR_AS(::tessera::Error, expression, __VA_ARGS__)
#define REQUIRE_INPUT_ERROR(expression, ...) REQUIRE_ERROR_AS(::tessera::InputError, expression, __VA_ARGS__)
