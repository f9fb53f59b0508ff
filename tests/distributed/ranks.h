#pragma once

// For cases tagged [ranks], which run on threads, on MPI processes and on NCCL processes.

#include <filesystem>
#include <functional>
#include <source_location>
#include <string>
#include <vector>

#include "distributed/world.h"
#include "tests/support/tensors.h"

namespace tessera::test {

/// Runs `function`, which may also take a `dist::ProcessGroup&`, on `count` ranks, and throws if any of them does.
/// Under a launcher every process runs the whole case: the first `count` take part, and a case that needs more is
/// skipped. So ranks share no variables, and only rank 0's process sees what rank 0 writes to one.
void on_ranks(int count, const std::function<void(dist::World&)>& function, dist::RunOptions options = {});

/// Rank 0's `path`. A collective: under a launcher each process has a TempDir of its own.
std::filesystem::path shared_path(const dist::ProcessGroup& group, const std::filesystem::path& path);

// Catch2's macros are not thread-safe, so ranks use these, which throw.

void expect(bool condition, const std::string& what, std::source_location where = std::source_location::current());
/// As `require_close`.
void expect_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {},
                  const std::string& what = "", std::source_location where = std::source_location::current());
void expect_close(const Tensor& actual, const std::vector<double>& expected, const Tolerance& tolerance = {},
                  const std::string& what = "", std::source_location where = std::source_location::current());
/// The shapes are equal, and `relative_error` is at most `bound`.
void expect_match(const Tensor& actual, const Tensor& expected, double bound, const std::string& what = "",
                  std::source_location where = std::source_location::current());
/// `action` throws an Error whose message holds each of `parts`.
void expect_error(const std::function<void()>& action, const std::vector<std::string>& parts,
                  std::source_location where = std::source_location::current());

}  // namespace tessera::test

#define RANK_REQUIRE(...) ::tessera::test::expect(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__)
#define RANK_REQUIRE_ERROR(expression, ...) \
  ::tessera::test::expect_error([&] { static_cast<void>(expression); }, {__VA_ARGS__})
