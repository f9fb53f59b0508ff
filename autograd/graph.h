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
  /// After 8 replays, then 16 more and so on up to this many, the function runs again, and the call throws if it no
  /// longer does what was being replayed. 0 never checks.
  int64_t check_every = 1000;
  int64_t max_recordings = 16;  ///< Past this many shapes and modes, the one unused for longest is forgotten.
};

struct GraphStats {
  int64_t recordings = 0;  ///< Calls that ran the function.
  int64_t replays = 0;     ///< Calls that did not.
  // Of the latest replay.
  int64_t recorded_launches = 0;
  int64_t launches = 0;     ///< After dead work was dropped and the rest was fused.
  int64_t arena_bytes = 0;  ///< For all tensors that live only during the step.
};

namespace detail {

/// A Graph without its types.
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

  /// `run` calls the function with the tensors that `call` points to, which this may first replace.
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

/// A function whose device work is recorded, optimised and from then on replayed without running the function. Every
/// call has the effect of exactly one call of the function, and returns new tensors with no history. docs/graphs.md
/// says what a function may do; a call throws where it does something else. Use it on one thread.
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
  /// Forgets every recording and frees its memory. Call it after changing a C++ value that the function reads.
  void reset() { runner_.reset(); }

 private:
  std::function<Result(Args...)> function_;
  detail::GraphRunner runner_;
};

/// `auto step = graph([&](const Tensor& x, const Tensor& y) { ...; return loss; });`
template <class Function>
[[nodiscard]] auto graph(Function function, const GraphOptions& options = {}) {
  const auto wrap = [&]<class Signature>(std::function<Signature> typed) {
    return Graph<Signature>(std::move(typed), options);
  };
  return wrap(std::function(std::move(function)));
}

}  // namespace tessera
