#pragma once

#include <memory>
#include <string>

#include "core/cuda/cudnn/flash_problem.h"
#include "core/cuda/runtime/algorithms.h"

namespace tessera::detail::cuda {

struct CudnnTarget;

/// One pass of cuDNN's flash attention, for fixed shapes and strides. Its engines are numbered from the most promising.
class FlashGraph {
 public:
  virtual ~FlashGraph() = default;

  virtual size_t engines() const = 0;
  /// Compiles an engine's kernels, which takes about a second.
  virtual Refusal compile(size_t engine) = 0;
  /// The problem is like the one that the graph was built for. A query that sees no key may get any result.
  virtual Refusal run(size_t engine, const Launch& work, const FlashProblem& problem) = 0;
};

/// Compiles nothing, and the arrays need hold no memory. Null, with the reason, where cuDNN has no engine.
std::unique_ptr<FlashGraph> build_flash_graph(const Launch& work, const FlashProblem& problem, std::string& why_not);
/// Likewise, for any GPU. Only in a build that has cudnn-frontend.
std::unique_ptr<FlashGraph> build_flash_graph(const CudnnTarget& target, const FlashProblem& problem,
                                              std::string& why_not);

}  // namespace tessera::detail::cuda
