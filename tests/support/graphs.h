#pragma once

#include <set>
#include <string>

#include "autograd/profiler.h"
#include "tests/support/tensors.h"

namespace tessera::test {

/// Empty if a graph's result is an eager one's: exactly on the CPU, and elsewhere within `bound`, in relative norm.
inline std::string graph_mismatch(const Tensor& graphed, const Tensor& eager, double bound) {
  if (graphed.dtype() != eager.dtype()) return "the dtypes differ";
  if (eager.device().is_cpu() && device().is_cpu()) return mismatch(graphed, eager, {.atol = 0});
  const double error = relative_error(graphed, eager);
  return error <= bound || mismatch(graphed, eager, {}).empty() ? "" : "the relative error is " + std::to_string(error);
}

/// The names of the operations that `run` launches.
template <class Run>
std::multiset<std::string> operations_of(Run&& run) {
  const Profiler profiler;
  run();
  std::multiset<std::string> names;
  for (const ProfileRow& row : profiler.by_operation()) {
    for (int64_t count = 0; count < row.launches; ++count) names.insert(row.name);
  }
  return names;
}

}  // namespace tessera::test

#define REQUIRE_AS_EAGER(graphed, eager, bound) \
  ::tessera::test::require_no_problem(::tessera::test::graph_mismatch(graphed, eager, bound), CATCH_INTERNAL_LINEINFO)
