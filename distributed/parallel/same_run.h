#pragma once

#include <memory>
#include <string_view>

#include "core/dispatch/replica.h"
#include "distributed/parallel/parallel_state.h"

// Makes sure that all ranks work on one run: one seed, and one sequence of global batches. These are collectives that
// make the host wait. When ranks disagree, all of them throw the same InputError.
namespace tessera::detail {

/// Tells this rank's per-sample draws and loaders the data rank and the first rank's seed. Null on one rank.
std::shared_ptr<Replica> make_replica(const ParallelState& state);

void require_same_loader(std::string_view op, const dist::Mesh& mesh, const LoaderSettings& settings);

/// Compares the loaders that gave the ranks their latest batches, and `batch` where the caller has it. It also takes
/// the first rank's seed again, as ranks may have been seeded since `parallelize`. Where the pass
/// `needs_global_size` for its weights, batches that give none must be of one size.
void require_same_run(std::string_view op, const ParallelState& state, const data::Batch* batch = nullptr,
                      bool needs_global_size = false);

}  // namespace tessera::detail
