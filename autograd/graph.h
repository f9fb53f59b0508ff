#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "graph_call.h"

namespace tessera {

struct GraphOptions {
  bool fuse = true;     ///< Replaces chains of operations by fused kernels.
  bool capture = true;  ///< On a GPU, replays as CUDA graphs.
  /// The longest interval, in replays, between checks. A check runs the function again, and throws if it no longer
  /// matches the recording. Intervals start at 8 and double. 0 turns checks off.
  int64_t check_every = 1000;
  int64_t max_recordings = 16;  ///< The most recordings to keep. The least recently used is dropped.
};

struct GraphStats {
  int64_t recordings = 0;  ///< Calls that ran the function.
  int64_t replays = 0;     ///< Calls that replayed a recording.
  // The remaining fields describe the latest replay.
  int64_t recorded_launches = 0;
  int64_t launches = 0;     ///< Launches left after dead-code elimination and fusion.
  int64_t arena_bytes = 0;  ///< Memory for the step's temporary tensors.
};

namespace detail {

/// The type-erased implementation of Graph.
class GraphRunner {
 public:
  struct Results {
    std::vector<Tensor> tensors;
    std::shared_ptr<const void> places;  ///< What the function returned, with its tensors taken out.
  };

  explicit GraphRunner(const GraphOptions& options);
  ~GraphRunner();
  GraphRunner(GraphRunner&&) noexcept;
  GraphRunner& operator=(GraphRunner&&) noexcept;

  /// `run` calls the function with the tensors that `call` points to. The runner may replace those tensors first.
  Results operator()(const GraphCall& call, const std::function<Results()>& run);
  const GraphStats& stats() const;
  void reset();
  /// Frees the memory of the temporaries until the next replay, and keeps the recordings.
  void release_arenas();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

template <class Signature>
class Graph;

/// Records a function's device work, optimises it and replays it on later calls. Every call has the effect of exactly
/// one call of the function, and returns new, detached tensors. A call throws if the function breaks the rules in
/// docs/graphs.md. Use a Graph from one thread only.
template <class Result, class... Args>
class Graph<Result(Args...)> {
  static_assert(std::is_void_v<Result> || detail::is_tensor_tree<Result>(),
                "a graph returns nothing, or tensors, alone or in vectors, optionals, pairs, arrays and tuples");
  static_assert(((!std::is_reference_v<Args> || std::is_const_v<std::remove_reference_t<Args>>) && ...),
                "a graph takes its arguments by value or by const reference");

 public:
  explicit Graph(std::function<Result(Args...)> function, const GraphOptions& options = {})
      : function_(std::move(function)), runner_(options) {}

  Result operator()(std::remove_cvref_t<Args>... arguments) {
    detail::GraphCall call;
    (detail::describe_argument(arguments, call), ...);
    if constexpr (std::is_void_v<Result>) {
      runner_(call, [&] {
        function_(arguments...);
        return detail::GraphRunner::Results();
      });
    } else {
      const auto [tensors, places] = runner_(call, [&] {
        const auto result = std::make_shared<Result>(function_(arguments...));
        return detail::GraphRunner::Results{detail::take_tensors(*result), result};
      });
      Result result = *static_cast<const Result*>(places.get());
      detail::put_tensors(result, tensors);
      return result;
    }
  }

  const GraphStats& stats() const { return runner_.stats(); }
  /// Drops every recording and frees its memory. Call it after changing a C++ value that the function reads.
  void reset() { runner_.reset(); }

 private:
  std::function<Result(Args...)> function_;
  detail::GraphRunner runner_;
};

/// Wraps a function in a Graph: `auto step = graph([&](const Tensor& x, const Tensor& y) { ...; return loss; });`
template <class Function>
[[nodiscard]] auto graph(Function function, const GraphOptions& options = {}) {
  const auto wrap = [&]<class Signature>(std::function<Signature> typed) {
    return Graph<Signature>(std::move(typed), options);
  };
  return wrap(std::function(std::move(function)));
}

}  // namespace tessera
