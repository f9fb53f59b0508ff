#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "distributed/checkpoint.h"
#include "distributed/checkpoint/manifest.h"

// A folder of checkpoints. Each is written under a hidden name and renamed when it is complete, and is hidden again
// before it is deleted, so a kill never leaves a part of one under a published name.
namespace tessera::detail {

struct PublishedStep {
  int64_t step;
  std::filesystem::path path;
};

/// Oldest first, by name alone. A folder that does not exist has none.
std::vector<PublishedStep> published_steps(const std::filesystem::path& folder);

/// Clears what killed runs left, sets the `damaged` checkpoints aside, and makes the hidden folder that all ranks write
/// a step to. Returns its name.
std::string begin_save(const std::filesystem::path& folder, int64_t step,
                       const std::set<std::filesystem::path>& damaged);

/// Records that a rank's pieces are durable.
void write_receipt(const std::filesystem::path& staging, int rank, const Manifest& own);

/// If every rank's receipt is there, publishes the checkpoint and deletes those no longer kept. All ranks may try at
/// once, with no communication, and exactly one gets true.
bool try_to_publish(const std::filesystem::path& staging, int ranks, const dist::CheckpointerOptions& options);

/// Deletes what it can; the rest is cleared by a later save.
void discard(const std::filesystem::path& checkpoint);

}  // namespace tessera::detail
