#include "tests/distributed/ranks.h"

#include <numeric>
#include <stdexcept>

#include "core/errors/fail.h"
#include "distributed/launch/launcher.h"

namespace tessera::test {
namespace {

using detail::text;

constexpr double longest_wait_seconds = 120;

void expect_no_problem(const std::string& problem, const std::string& what, std::source_location where) {
  if (problem.empty()) return;
  throw std::logic_error(
      text("{}:{}: {}{}{}", where.file_name(), where.line(), what, what.empty() ? "" : ": ", problem));
}

}  // namespace

void on_ranks(int count, const std::function<void(dist::World&)>& function, dist::RunOptions options) {
  options.device = device().type();
  options.share_gpus = true;
  options.timeout_seconds = std::min(options.timeout_seconds, longest_wait_seconds);
  const auto launcher = detail::detect_launcher(detail::current_environment);
  if (!launcher) {
    options.backend = dist::Backend::threads;
    dist::run(count, function, options);
    return;
  }
  if (count > launcher->size) SKIP(text("needs more than the {} ranks that were launched", launcher->size));
  const auto on_first_ranks = [&](dist::World& world) {
    const bool takes_part = world.rank() < count;
    std::vector<int> ranks(takes_part ? count : 1);
    std::iota(ranks.begin(), ranks.end(), takes_part ? 0 : world.rank());
    dist::World first(world.subgroup(ranks), world.backend(), world.rank(), count);
    if (takes_part) function(first);
  };
  dist::run(0, on_first_ranks, options);
}

std::filesystem::path shared_path(const dist::ProcessGroup& group, const std::filesystem::path& path) {
  return group.all_gather_bytes(path.string()).front();
}

void expect(bool condition, const std::string& what, std::source_location where) {
  expect_no_problem(condition ? "" : "does not hold", what, where);
}

void expect_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance, const std::string& what,
                  std::source_location where) {
  expect_no_problem(mismatch(actual, expected, tolerance), what, where);
}

void expect_close(const Tensor& actual, const std::vector<double>& expected, const Tolerance& tolerance,
                  const std::string& what, std::source_location where) {
  expect_no_problem(mismatch(actual, expected, tolerance), what, where);
}

void expect_match(const Tensor& actual, const Tensor& expected, double bound, const std::string& what,
                  std::source_location where) {
  if (actual.shape() != expected.shape()) expect_close(actual, expected, {}, what, where);
  const double error = relative_error(actual, expected);
  expect_no_problem(error <= bound ? "" : text("the relative error is {:.3g}, above {}", error, bound), what, where);
}

void expect_error(const std::function<void()>& action, const std::vector<std::string>& parts,
                  std::source_location where) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) expect_no_problem("lacks: " + part, message, where);
    }
    return;
  }
  expect_no_problem("threw nothing", "", where);
}

}  // namespace tessera::test
