#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/dispatch/scope.h"

// What a rank knows of its place in a run. A plain loop passes tensors and not batches, so `parallelize` and loaders
// leave that here, for per-sample draws and for the check that the ranks agree.
namespace tessera::detail {

/// One call of `manual_seed`. The count tells apart calls that happen to give the same seed.
struct Seeding {
  int64_t count = 0;
  uint64_t seed = 0;

  static Seeding current();
  friend bool operator==(const Seeding&, const Seeding&) = default;
};

/// A model that is parallelized over several ranks.
struct Replica {
  std::shared_ptr<const Scope> model;
  int data_rank = 0;
  int data_ranks = 1;
  Seeding own{};
  uint64_t run_seed = 0;        ///< The first rank's, which stands in for `own` in per-sample draws and loaders.
  uint64_t data_rank_seed = 0;  ///< That of this data rank's first rank, for draws on data of its own.
  std::optional<uint64_t> drawn_seed{};  ///< Of its latest per-sample draw without a SamplePositionGuard.
};

/// Names and values that must be the same on all ranks that share out the same global batches.
using LoaderSettings = std::vector<std::pair<std::string, std::string>>;

/// The batch that a loader gave last.
struct LoaderShare {
  struct Range {
    int64_t first_sample = 0;
    int64_t size = 0;
  };

  std::weak_ptr<const LoaderSettings> settings{};  ///< Expires with the loader.
  int rank = 0;
  int world = 1;
  int64_t step = 0;
  Range latest{};
  Range full{};  ///< Of a batch that is not short.
};

struct ReplicaState {
  std::vector<std::weak_ptr<Replica>> replicas{};
  LoaderShare share{};
  int64_t micro_batch_size = 0;  ///< Of the pass that `forward_backward` or `evaluate` is running.
  /// A data rank other than the first has drawn for sample 0 since a loader last gave it a share. Its positions are
  /// then not those of a global batch, so only its seed keeps its draws apart from the other data ranks'.
  bool has_own_data = false;
};

/// That of the current context. A worker starts with an empty one, because it runs no part of the model.
ReplicaState& replica_state();

/// The latest replica whose own seeding that is, or null.
std::shared_ptr<Replica> replica_seeded_by(const Seeding& seeding);
/// Call it before a per-sample draw at the first sample of a batch.
void note_draw_at_first_sample();
/// The seed of per-sample draws.
uint64_t per_sample_seed();

/// Without a SamplePositionGuard: how many elements of a per-sample draw by the module at `scope` belong to the
/// samples of earlier data ranks. This rank's part has `rows` rows and `elements` elements.
int64_t elements_of_earlier_ranks(const Scope* scope, int64_t rows, int64_t elements);

}  // namespace tessera::detail
