#include "distributed/checkpoint/folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <random>
#include <tuple>
#include <utility>

#include "core/errors/fail.h"
#include "core/io/atomic_file.h"

namespace tessera {

namespace fs = std::filesystem;

namespace detail {
namespace {

constexpr std::string_view step_prefix = "step-";
constexpr std::string_view saving_prefix = ".saving-";
constexpr std::string_view deleting_prefix = ".deleting-";
/// Marks a checkpoint while another of the same step takes its name. It counts as published until then.
constexpr std::string_view replaced_suffix = ".replaced";

std::string step_name(int64_t step) { return text("{}{:08}", step_prefix, step); }
std::string unique_suffix() { return text("{:08x}", std::random_device()()); }
fs::path receipt_path(const fs::path& staging, int rank) { return staging / text("rank-{:05}.json", rank); }

std::optional<int64_t> step_of(std::string_view name) {
  if (name.ends_with(replaced_suffix)) name.remove_suffix(replaced_suffix.size());
  if (!name.starts_with(step_prefix)) return {};
  int64_t step = -1;
  std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
  return step >= 0 && name == step_name(step) ? std::optional(step) : std::nullopt;
}

std::vector<fs::path> contents_of(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    fail<InputError>("checkpoint: cannot list '{}': {}", folder, error.message());
  }
  return {begin(entries), end(entries)};
}

void rename_or_fail(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) fail("checkpoint: cannot rename '{}' to '{}': {}", from, to, error.message());
}

void merge_into(Manifest& all, const Manifest& part) {
  for (const auto& [key, tensor] : part.tensors) {
    const auto found = all.tensors.find(key);
    if (found == all.tensors.end() || found->second.shape != tensor.shape || found->second.dtype != tensor.dtype) {
      fail("checkpoint: the ranks disagree about '{}'; all must build the same model and optimizer", key);
    }
    found->second.pieces.insert(found->second.pieces.end(), tensor.pieces.begin(), tensor.pieces.end());
  }
}

void give_name(const fs::path& staging, int64_t step) {
  const fs::path name = staging.parent_path() / step_name(step);
  const fs::path replaced = fs::path(name) += replaced_suffix;
  if (fs::exists(name)) {
    discard(replaced);
    rename_or_fail(name, replaced);
  }
  rename_or_fail(staging, name);
  sync_directory(name.parent_path());
  discard(replaced);
}

/// One whose manifest cannot be read neither counts nor is deleted.
void prune(const fs::path& folder, const dist::CheckpointerOptions& options) {
  // Reading every manifest at each save would take time quadratic in a run that keeps them all.
  if (options.keep_last == 0 || std::ssize(published_steps(folder)) <= options.keep_last) return;
  std::vector<ListedStep> all = list_steps(folder);
  std::erase_if(all, [](const ListedStep& listed) { return !listed.manifest; });
  const std::optional<size_t> best = best_of(all, options.higher_is_better);
  for (size_t index = 0; index + static_cast<size_t>(options.keep_last) < all.size(); ++index) {
    if (index != best) discard(all[index].published.path);
  }
}

bool is_superseded(const fs::path& path) {
  return path.extension() == replaced_suffix && step_of(path.filename().string()) &&
         fs::exists(fs::path(path).replace_extension());
}

std::vector<PublishedStep> scan(const fs::path& folder) {
  std::vector<PublishedStep> steps;
  for (const fs::path& path : contents_of(folder)) {
    const std::optional<int64_t> step = step_of(path.filename().string());
    if (step) steps.push_back({*step, path, inode_of(path)});
  }
  // A step sorts before the one that it replaces, which then does not count.
  std::ranges::sort(steps, {}, [](const PublishedStep& each) { return std::tie(each.step, each.path); });
  const auto superseded = std::ranges::unique(steps, {}, &PublishedStep::step);
  steps.erase(superseded.begin(), superseded.end());
  return steps;
}

std::string metric_of(const Manifest& manifest) {
  const std::string prefix = text("best/{}", best_metric_prefix);
  const auto found = manifest.tensors.lower_bound(prefix);
  return found != manifest.tensors.end() && found->first.starts_with(prefix) ? found->first.substr(prefix.size()) : "";
}

void forget_other_metrics(std::vector<ListedStep>& steps) {
  std::string latest;
  bool has_changed = false;
  for (size_t index = steps.size(); index-- > 0;) {
    ListedStep& step = steps[index];
    if (latest.empty()) latest = step.metric;
    has_changed = has_changed || (!step.metric.empty() && step.metric != latest);
    if (has_changed && step.manifest) step.manifest->score.reset();
  }
}

ListedStep with_manifest(const PublishedStep& published) {
  try {
    Manifest manifest = read_manifest(published.path / manifest_name);
    std::string metric = metric_of(manifest);
    manifest.tensors.clear();
    return {.published = published, .manifest = std::move(manifest), .metric = std::move(metric)};
  } catch (const InputError& error) {
    return {.published = published, .problem = error.what()};
  }
}

}  // namespace

uint64_t inode_of(const fs::path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

bool PublishedStep::is_gone() const { return inode_of(path) != inode; }

std::vector<PublishedStep> published_steps(const fs::path& folder) {
  // A scan that overlaps two renames can miss both the new checkpoint and the old one.
  std::vector<PublishedStep> steps = scan(folder);
  for (std::vector<PublishedStep> again; (again = scan(folder)) != steps;) steps = std::move(again);
  return steps;
}

std::vector<ListedStep> list_steps(const fs::path& folder) {
  std::vector<ListedStep> steps;
  do {
    steps.clear();
    for (const PublishedStep& published : published_steps(folder)) steps.push_back(with_manifest(published));
  } while (
      std::ranges::any_of(steps, [](const ListedStep& each) { return !each.manifest && each.published.is_gone(); }));
  forget_other_metrics(steps);
  return steps;
}

std::optional<size_t> best_of(const std::vector<ListedStep>& steps, bool higher_is_better) {
  const double sign = higher_is_better ? 1 : -1;
  std::optional<double> best_score;
  std::optional<size_t> best;
  for (size_t index = 0; index < steps.size(); ++index) {
    const std::optional<double> score = steps[index].score();
    if (!score || (best_score && sign * *score <= sign * *best_score)) continue;
    best_score = score;
    best = index;
  }
  return best;
}

bool is_published(const fs::path& path) {
  std::error_code error;
  return step_of(path.filename().string()) && fs::exists(path / manifest_name, error);
}

std::string begin_save(const fs::path& folder, int64_t step, const std::set<fs::path>& damaged) {
  for (const PublishedStep& published : published_steps(folder)) {
    if (damaged.contains(published.path)) {
      // The fault may be mendable, or the file system's, so deleting it is left to the user.
      rename_or_fail(published.path, folder / text("damaged-{}-{}", step_name(published.step), unique_suffix()));
    } else if (published.step > step) {
      fail<InputError>(
          "checkpoint: cannot save step {}, as '{}' is later; resume with load_latest, remove it, or use another "
          "folder",
          step, published.path);
    }
  }
  for (const fs::path& path : contents_of(folder)) {
    const std::string name = path.filename().string();
    if (name.starts_with(saving_prefix) || name.starts_with(deleting_prefix) || is_superseded(path)) discard(path);
  }

  std::string name = text("{}{}-{}", saving_prefix, step_name(step), unique_suffix());
  std::error_code error;
  const bool is_new = !fs::exists(folder, error);
  fs::create_directories(folder / name, error);
  if (error)
    fail("checkpoint: cannot make a folder in '{}': {}; earlier checkpoints are unchanged", folder, error.message());
  if (is_new) sync_directory(folder / "..");
  return name;
}

void write_receipt(const fs::path& staging, int rank, const Manifest& own) {
  write_file_atomically(receipt_path(staging, rank), format_manifest(own));
}

bool try_to_publish(const fs::path& staging, int ranks, const dist::CheckpointerOptions& options) {
  std::error_code error;
  for (int rank = ranks - 1; rank > 0; --rank) {
    if (!fs::exists(receipt_path(staging, rank), error)) return false;
  }
  // Only one rename of the first rank's receipt can succeed, which elects the publisher.
  const fs::path manifest_path = staging / manifest_name;
  fs::rename(receipt_path(staging, 0), manifest_path, error);
  if (error) return false;

  Manifest manifest = read_manifest(manifest_path);
  for (int rank = 1; rank < ranks; ++rank) {
    merge_into(manifest, read_manifest(receipt_path(staging, rank)));
    fs::remove(receipt_path(staging, rank));
  }
  require_complete(manifest, staging);
  if (ranks > 1) write_file_atomically(manifest_path, format_manifest(manifest));
  sync_directory(staging);
  give_name(staging, manifest.step);
  prune(staging.parent_path(), options);
  return true;
}

void discard(const fs::path& checkpoint) {
  const fs::path hidden = checkpoint.parent_path() / text("{}{}", deleting_prefix, unique_suffix());
  std::error_code error;
  fs::rename(checkpoint, hidden, error);
  if (!error) {
    fs::remove_all(hidden, error);
  } else if (checkpoint.filename().string().starts_with('.')) {
    fs::remove_all(checkpoint, error);  // A full disk may refuse even the rename.
  }
}

}  // namespace detail

std::vector<dist::CheckpointInfo> dist::list_checkpoints(const fs::path& folder) {
  std::vector<CheckpointInfo> found;
  for (const auto& [published, manifest, problem, metric] : detail::list_steps(folder)) {
    if (!manifest) continue;
    found.push_back(
        {.path = published.path, .step = manifest->step, .score = manifest->score, .metadata = manifest->metadata});
  }
  return found;
}

}  // namespace tessera
