#include "tools/cli/image_sets.h"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/fail.h"
#include "core/settings.h"
#include "data/cifar100.h"
#include "data/cifar_batches.h"
#include "data/cifar_source.h"
#include "data/folder_listing.h"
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

/// None for what cannot be listed, which its reader then reports.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  const std::vector<fs::directory_entry> entries = detail::visible_entries(folder, ignored);
  return {entries.begin(), entries.end()};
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

data::ImageFolder open_part(ImageSets& sets, const fs::path& folder, const data::ImageFolderOptions& options) {
  data::ImageFolder images(folder, options);
  const auto shown = [](const fs::path& path) { return printable_text(path.string()); };
  if (!images.skipped().empty()) {
    sets.warnings.push_back(
        detail::text("{} pictures are left out, such as {}; only JPEG and PNG files inside class folders count",
                     images.skipped().size(), shown(images.skipped().front())));
  }
  const auto is_nested = [&](int64_t index) {
    return images.path(index).lexically_relative(folder).parent_path().has_parent_path();
  };
  if (is_nested(0) && is_nested(images.size() - 1)) {
    sets.warnings.push_back(
        detail::text("{} counts as class '{}'; if its own folder is the class, point --data one level further in",
                     shown(images.path(0)), shown(*images.path(0).lexically_relative(folder).begin())));
  }
  return images;
}

/// Each class gives its share, chosen by a checksum of the names, so that a new file moves few others across.
void hold_out(ImageSets& sets, const data::ImageFolder& all, double share, const fs::path& folder) {
  std::map<fs::path, std::multimap<uLong, int64_t>> by_class;
  for (int64_t index = 0; index < all.size(); ++index) {
    const fs::path name = all.path(index).lexically_relative(folder);
    by_class[*name.begin()].emplace(crc32_z(0, reinterpret_cast<const Bytef*>(name.c_str()), name.native().size()),
                                    index);
  }
  std::vector<int64_t> kept;
  std::vector<int64_t> held;
  for (const auto& [name, members] : by_class) {
    const int64_t due = std::llround(share * static_cast<double>(kept.size() + held.size() + members.size()));
    for (const auto& [checksum, index] : members) (std::ssize(held) < due ? held : kept).push_back(index);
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
  std::optional<fs::path> train = part_named(folder, {"train", "training"});
  const std::optional<fs::path> test = part_named(folder, {"val", "valid", "validation", "test", "testing"});
  // Beside other folders and no test part, it is a class, as of vehicles.
  if (const auto entries = entries_of(folder); !test && std::count_if(entries.begin(), entries.end(), is_folder) > 1)
    train.reset();
  if (test && !train && !test_only)
    fail<InputError>("--data: {} has the test part {} but no folder named train", folder, *test);

  ImageSets sets{.side = stored_side(settings)};
  data::ImageFolderOptions options{sets.side, settings.classes, test_only ? 0 : std::llround(settings.cache_gb * 1e9)};
  const fs::path first_folder = train.value_or(test.value_or(folder));
  const data::ImageFolder first = open_part(sets, first_folder, options);
  if (first.classes().size() < 2) {
    fail<InputError>("--data: {} has only one class; if the classes are inside {}, give that folder", first_folder,
                     first_folder / first.classes().front());
  }
  if (!test && (settings.holdout || !test_only)) {
    hold_out(sets, first, settings.holdout.value_or(usual_holdout), first_folder);
    return sets;
  }
  if (settings.holdout) sets.warnings.push_back(detail::text("--holdout has no effect, as {} is the test set", *test));

  options.classes = first.classes();
  options.cache_bytes /= 4;
  const data::ImageFolder scored = train && test ? open_part(sets, *test, options) : first;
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
    fail<InputError>(
        "--data: {} does not exist; {}", settings.data,
        guess ? "did you mean " + *guess + "?" : "give a folder of class folders, a copy of CIFAR, cifar10 or shapes");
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
