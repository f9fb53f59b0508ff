#include "autograd/graph.h"

#include "autograd/engine/node.h"
#include "core/errors/require.h"
#include "core/graph/step_cache.h"

namespace tessera::detail {
namespace {

graphs::StepCache::Options checked(const GraphOptions& options) {
  return {.fuses = options.fuse,
          .captures = options.capture,
          .check_every = require_non_negative("graph", "check_every", options.check_every),
          .max_recordings = require_positive("graph", "max_recordings", options.max_recordings),
          .origin = current_origin};
}

std::vector<Array> arrays_of(const std::vector<Tensor>& tensors) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const Tensor& tensor : tensors) arrays.push_back(array_or_none(tensor));
  return arrays;
}

}  // namespace

class GraphRunner::State {
 public:
  explicit State(const GraphOptions& options) : cache(checked(options)) {}

  graphs::StepCache cache;
  GraphStats stats;
  bool is_running = false;
};

GraphRunner::GraphRunner(const GraphOptions& options) : state_(std::make_unique<State>(options)) {}
GraphRunner::~GraphRunner() = default;
GraphRunner::GraphRunner(GraphRunner&&) noexcept = default;
GraphRunner& GraphRunner::operator=(GraphRunner&&) noexcept = default;

const GraphStats& GraphRunner::stats() const { return state_->stats; }

void GraphRunner::reset() {
  if (state_->is_running) fail("graph: reset() was called from inside the step; call it between steps");
  state_->cache.clear();
}

void GraphRunner::release_arenas() { state_->cache.release_arenas(); }

GraphRunner::Results GraphRunner::operator()(const GraphCall& call, const std::function<Results()>& run) {
  graphs::StepCache::Call given{.arguments = {},
                                .values = call.values,
                                .positions = call.positions,
                                .epochs = call.epochs,
                                .may_run_eagerly = call.may_run_eagerly};
  std::vector<std::pair<size_t, ActivationSharding>> shards;
  for (const Tensor* tensor : call.tensors) {
    if (tensor->defined() && tensor->requires_grad()) {
      fail("graph: argument {} requires gradients, which cannot pass out of a graph; capture it, or pass its detach()",
           given.arguments.size());
    }
    if (tensor->defined() && sharding_of(impl_of(*tensor)).tensor_rank) {
      // A step that was recorded for a whole tensor, or for another shard, would draw other dropout masks.
      const auto& [index, sharding] = shards.emplace_back(given.arguments.size(), sharding_of(impl_of(*tensor)));
      given.values.insert(given.values.end(),
                          {static_cast<int64_t>(index), *sharding.tensor_rank, sharding.sequence_length.value_or(-1)});
    }
    given.arguments.push_back(array_or_none(*tensor));
  }
  // Inside another graph this is part of that one's step. Looking for anomalies reads every result on the host.
  if (graphs::is_recording() || context().detect_anomalies) {
    Results results = run();
    for (Tensor& result : results.tensors) result = result.defined() ? result.detach().clone() : result;
    return results;
  }

  const ScopedValue running(state_->is_running, true);
  const auto [results, plan, recorded_launches] = state_->cache(given, [&](const std::vector<Array>& arguments) {
    for (size_t index = 0; index < arguments.size(); ++index) *call.tensors[index] = wrap(arguments[index]);
    for (const auto& [index, sharding] : shards) impl_of(*call.tensors[index]).sharding = sharding;
    const Results made = run();
    // They may have gained a history, which holds on to the step's tensors.
    for (Tensor* tensor : call.tensors) *tensor = {};
    return graphs::StepCache::Results{arrays_of(made.tensors), made.places};
  });

  GraphStats& stats = state_->stats;
  if (plan == nullptr) {
    ++stats.recordings;
  } else {
    stats = {stats.recordings, stats.replays + 1, recorded_launches, plan->launches(), plan->arena_bytes()};
  }
  Results wrapped{.tensors = {}, .places = results.extra};
  for (const Array& array : results.arrays) wrapped.tensors.push_back(wrap(array));
  return wrapped;
}

}  // namespace tessera::detail
