#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "distributed/checkpoint.h"
#include "distributed/checkpoint/manifest.h"

// A folder of checkpoints. Each is written under a hidden name and renamed when it is complete, and is hidden again
// before it is deleted, so a kill never leaves a part of one under a published name. Readers take no
// lock: one that fails asks whether its checkpoint `is_gone`, and if so lists the folder again.
namespace tessera::detail {

/// A Trainer saves its best score so far in every checkpoint, in the entry "best". A further key there, which starts
/// like this, names the metric.
constexpr std::string_view best_metric_prefix = "metric.";

/// 0 if nothing has that name.
uint64_t inode_of(const std::filesystem::path& path);

struct PublishedStep {
  int64_t step = 0;
  std::filesystem::path path;
  uint64_t inode = 0;  ///< Tells it from a later checkpoint of the same name.

  /// Whether a running job has deleted or replaced it since it was listed.
  bool is_gone() const;
  bool operator==(const PublishedStep&) const = default;
};

/// Oldest first, by name alone. A folder that does not exist has none.
std::vector<PublishedStep> published_steps(const std::filesystem::path& folder);

struct ListedStep {
  PublishedStep published;
  std::optional<Manifest> manifest{};  ///< Without its tensors. Unset if it cannot be read.
  std::string problem{};               ///< Why not.
  std::string metric{};                ///< What its score measures. Empty if it does not say.

  std::optional<double> score() const { return manifest ? manifest->score : std::nullopt; }
};

/// The same with their manifests, as they all were at one moment. Scores from before a change of the metric are left
/// out, since they cannot be compared.
std::vector<ListedStep> list_steps(const std::filesystem::path& folder);

/// The index of the first with the best score.
std::optional<size_t> best_of(const std::vector<ListedStep>& steps, bool higher_is_better);

/// Whether the folder has a checkpoint's name, and a manifest.
bool is_published(const std::filesystem::path& path);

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
