#include "tools/cli/image_sets.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/settings.h"
#include "data/cifar100.h"
#include "data/cifar_batches.h"
#include "data/cifar_source.h"
#include "data/image_folder.h"
#include "data/shapes.h"
#include "distributed/comm/rank_context.h"
#include "tools/cli/models.h"
#include "tools/cli/words.h"
#include "tools/trainer/progress.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::fail;

/// Keeps the data out of the calling rank's allocator.
class ApartFromRanks {
 private:
  detail::Context context_{detail::state_for_rank(Device::cpu(), get_num_threads())};
  detail::ContextGuard guard_{context_};
};

ImageSets in_memory(const data::Splits& splits) {
  return {std::make_shared<data::TensorDataset>(splits.train), std::make_shared<data::TensorDataset>(splits.test)};
}

/// The visible ones.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!entry->path().filename().string().starts_with('.')) entries.push_back(*entry);
  }
  return entries;
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// The subfolder with the first of these names that holds folders itself, as a class called "train" would not.
std::optional<fs::path> part_named(const fs::path& folder, std::initializer_list<std::string_view> names) {
  const std::vector<fs::path> entries = entries_of(folder);
  for (const std::string_view name : names) {
    for (const fs::path& entry : entries) {
      if (canonical(entry.filename().string()) != name) continue;
      const std::vector<fs::path> inner = entries_of(entry);
      if (std::any_of(inner.begin(), inner.end(), is_folder)) return entry;
    }
  }
  return {};
}

bool holds_class_folders(const fs::path& path) {
  const std::vector<fs::path> entries = entries_of(path);
  const auto is_cifar = [](const fs::path& entry) {
    return !detail::other_cifar_edition(entry.filename().string()).empty();
  };
  return !entries.empty() && std::none_of(entries.begin(), entries.end(), is_cifar);
}

void note_skipped(ImageSets& sets, const data::ImageFolder& images) {
  if (images.skipped().empty() || !sets.warning.empty()) return;
  sets.warning =
      detail::text("{} pictures are left out, such as {}; only JPEG and PNG files inside class folders count",
                   images.skipped().size(), printable_text(images.skipped().front().string()));
}

/// Takes evenly spaced images, so that every class gives its share.
void hold_out(ImageSets& sets, const data::ImageFolder& all, double share, const fs::path& folder) {
  std::vector<int64_t> kept;
  std::vector<int64_t> held;
  for (int64_t index = 0; index < all.size(); ++index) {
    const bool is_due = std::ssize(held) < std::llround(share * static_cast<double>(index + 1));
    (is_due ? held : kept).push_back(index);
  }
  if (held.empty() || kept.empty()) {
    fail<InputError>(
        "--holdout: {} of the {} images in {} leaves {} for testing; change it, or give folders train and val", share,
        all.size(), folder, held.size());
  }
  sets.train = std::make_shared<data::Subset>(all, kept);
  sets.test = std::make_shared<data::Subset>(all, held);
  sets.file_name = [all, held, folder](int64_t index) {
    return all.path(held[index]).lexically_relative(folder).string();
  };
}

ImageSets class_folders(const Settings& settings, bool test_only) {
  const fs::path folder = settings.data;
  const std::optional<fs::path> train = part_named(folder, {"train", "training"});
  const std::optional<fs::path> test = part_named(folder, {"val", "valid", "validation", "test", "testing"});
  ImageSets sets{.side = stored_side(settings)};
  data::ImageFolderOptions options{sets.side, settings.classes, test_only ? 0 : std::llround(settings.cache_gb * 1e9)};
  const data::ImageFolder first(train.value_or(test_only ? test.value_or(folder) : folder), options);
  note_skipped(sets, first);
  if (!test && (settings.holdout || !test_only)) {
    hold_out(sets, first, settings.holdout.value_or(usual_holdout), folder);
    return sets;
  }
  if (!train && !test_only)
    fail<InputError>("--data: {} has the test part {} but no folder named train", folder, *test);

  options.classes = first.classes();
  options.cache_bytes /= 4;
  const data::ImageFolder scored = train && test ? data::ImageFolder(*test, options) : first;
  note_skipped(sets, scored);
  sets.train = std::make_shared<data::ImageFolder>(first);
  sets.test = std::make_shared<data::ImageFolder>(scored);
  sets.file_name = [scored, folder](int64_t index) { return scored.path(index).lexically_relative(folder).string(); };
  return sets;
}

}  // namespace

bool is_named_dataset(const std::string& data) { return canonical(data) == "shapes" || canonical(data) == "cifar10"; }

int64_t stored_side(const Settings& settings) {
  return static_cast<int64_t>(static_cast<double>(image_size(settings)) / settings.eval_crop);
}

std::optional<ImageSets> find_data(const Settings& settings, bool test_only) {
  const ApartFromRanks apart;
  if (canonical(settings.data) == "shapes") return in_memory(data::shapes());
  if (canonical(settings.data) == "cifar10") {
    const std::optional<data::Splits> found = detail::find_cifar10({.test_only = test_only});
    return found ? std::optional(in_memory(*found)) : std::nullopt;
  }
  if (std::error_code ignored; !fs::exists(settings.data, ignored)) {
    if (canonical(settings.data) == "cifar100") {
      fail<InputError>(
          "--data: CIFAR-100 is not downloaded for you; give the path of cifar-100-binary.tar.gz, or of its folder");
    }
    const auto guess = nearest(settings.data, {"cifar10", "shapes"});
    if (guess) fail<InputError>("--data: {} does not exist; did you mean {}?", settings.data, *guess);
  }
  if (const auto cifar10 = detail::locate_cifar10(settings.data); !cifar10 || !is_folder(*cifar10)) {
    if (detail::locate_cifar100(settings.data)) return in_memory(data::load_cifar100(settings.data));
    if (!cifar10 && holds_class_folders(settings.data)) return class_folders(settings, test_only);
  }
  return in_memory(data::load_cifar10(settings.data, {.test_only = test_only}));
}

ImageSets load_data(const Settings& settings, bool test_only) {
  if (std::optional<ImageSets> found = find_data(settings, test_only)) return *found;
  const ApartFromRanks apart;
  return in_memory(data::cifar10({.test_only = test_only, .progress = train::download_progress("CIFAR-10")}));
}

}  // namespace tessera::cli
