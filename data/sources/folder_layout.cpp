// A folder is read from the top down. Folders that only wrap another are passed through. The first level with several
// image folders holds either splits, each of which is read in the same way, or classes. Where there is no such level
// the images are flat, and their labels come from a table or from their names.

#include "data/sources/folder_layout.h"

#include <algorithm>

#include "core/errors/fail.h"
#include "data/sources/class_names.h"
#include "data/sources/folder_reading.h"
#include "data/sources/folder_splits.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t max_levels = 16;
constexpr size_t most_tables_in_subfolder = 16;

[[noreturn]] void fail_unlabelled(const fs::path& folder, const Paths& tables) {
  const FoundImages found = find_images(folder);
  std::string cause = text("has {} images, such as '{}', but no labels", found.images.size(),
                           found.images.empty() ? fs::path() : found.images.front().filename());
  if (found.images.empty()) {
    cause = found.skipped.empty() ? "has no images"
                                  : text("has only files that cannot be read, such as '{}'", found.skipped.front());
  } else if (!tables.empty()) {
    cause += text(": '{}' does not give their file names beside a column of labels", tables.back());
  }
  for (const fs::path& file : list_folder(folder).other_files) {
    if (found.images.empty() || (file.extension() != ".xlsx" && file.extension() != ".ods")) continue;
    fail<InputError>("'{}' {}; if they are in '{}', save that as CSV", folder, cause, file);
  }
  fail<InputError>(
      "'{}' {}, and no subfolder with JPEG or PNG files for each class; give each class one, as in cat/1.jpg, or add "
      "a labels.csv with a file name and a label in each row",
      folder, cause);
}

Reading read_folder(const fs::path& top, Surroundings around);

/// Whether a test folder's reading gives true labels, not a wrapper's name, a placeholder or a few chance matches.
bool is_labelled(const Reading& test, const Surroundings& around) {
  const std::optional<ImageList>& list = test.train ? test.train : test.test;
  if (!list) return false;
  if (test.is_one_folder) return match_classes(list->classes, around.known_classes).front() != no_class;
  return !test.is_by_chance;
}

Reading read_splits(const FolderSplits& splits, Surroundings around) {
  Reading reading;
  if (!splits.train.empty()) {
    around.split = Split::train;
    reading = read_folder(splits.train, around);
    if (!reading.train || reading.is_one_folder) fail_unlabelled(splits.train, reading.tables);
    append(around.known_classes, reading.train->classes);
    std::sort(around.known_classes.begin(), around.known_classes.end());
    around.known_classes.erase(std::unique(around.known_classes.begin(), around.known_classes.end()),
                               around.known_classes.end());
  }
  for (const fs::path& other : splits.others) {
    if (split_name(other.filename().string()).split == Split::train)
      reading.warnings.push_back(text("{} is left out, as {} is the training set", other, splits.train));
  }
  around.split = Split::test;
  around.label_column = reading.label_column;
  // A test set's table often has no labels, but other columns.
  if (reading.train && around.label_column.empty()) around.label_column = "label";
  around.has_chosen_table = around.has_chosen_table && split_of_table(around.tables.front()) != Split::train;
  // Class folders need no guessing, so they come before tables and names.
  Paths tests = splits.tests;
  std::erase_if(tests, [](const fs::path& test) { return split_name(test.filename().string()).split != Split::test; });
  std::stable_partition(tests.begin(), tests.end(),
                        [](const fs::path& test) { return !list_folder(test).image_folders.empty(); });
  for (const fs::path& folder : tests) {
    Reading test = read_folder(folder, around);
    if (!is_labelled(test, around)) continue;
    reading.test = std::move(test.train ? test.train : test.test);
    append(reading.skipped, test.skipped);
    append(reading.warnings, test.warnings);
    if (std::error_code ignored; fs::equivalent(folder, splits.train, ignored)) {
      reading.warnings.push_back(
          text("{} is the same folder as {}, so it holds training images", folder, splits.train));
    }
    return reading;
  }
  if (!reading.train) fail_unlabelled(splits.tests.front(), around.tables);
  for (const fs::path& folder : splits.tests) {
    reading.skipped.push_back(folder);
    reading.warnings.push_back(text("{} has no labels of the training set's classes, so it is left out", folder));
  }
  const auto stray = std::find_if(splits.others.begin(), splits.others.end(), [](const fs::path& other) {
    return split_name(other.filename().string()).split == Split::none;
  });
  if (stray != splits.others.end())
    reading.warnings.push_back(text("{} is named as no split, so it is left out", *stray));
  return reading;
}

bool is_wrapper(const FolderListing& folder, const Surroundings& around) {
  if (folder.image_folders.size() != 1) return false;
  // A test set may have only one of the classes.
  return count_known(folder.image_folders, around) == 0 ||
         count_known(list_folder(folder.image_folders.front()).image_folders, around) > 0;
}

/// What lies beside the splits and wrappers is not used, but it may have been meant to be.
void account_for_rest(Reading& reading, const std::vector<FolderListing>& levels, bool has_train_folder) {
  Paths unused;
  for (const FolderListing& level : levels) {
    append(unused, level.pictures);
    append(unused, level.broken_links);
    for (const fs::path& link : level.broken_links) {
      const Split split = split_name(link.filename().string()).split;
      if (link.has_extension()) continue;
      if (split == Split::train && !has_train_folder) fail_broken_link(link, "the training set");
      if (split == Split::test && !reading.test) fail_broken_link(link, "the test set");
    }
    for (const fs::path& folder : level.other_folders) {
      const bool is_split = split_name(folder.filename().string()).is_standard;
      if (is_split && !(reading.train && reading.test))
        reading.warnings.push_back(text("{} holds no JPEG or PNG file, so it is left out", folder));
      if (level.image_folders.size() == 1) append(unused, find_images(folder).skipped);
    }
  }
  leave_out_unreadable(reading, unused, "they lie outside the class folders");
}

Paths tables_in(const FolderListing& folder) {
  Paths files = folder.other_files;
  for (const fs::path& inner : folder.other_folders) {
    const std::string name = lower_case(inner.filename().string());
    if (name != "annotations" && name != "labels" && name != "metadata") continue;
    // Detection sets keep a file for each image there.
    const Paths more = list_folder(inner).other_files;
    if (more.size() <= most_tables_in_subfolder) append(files, more);
  }
  std::erase_if(files, [](const fs::path& file) { return !may_be_label_table(file); });
  return files;
}

Reading read_folder(const fs::path& top, Surroundings around) {
  std::vector<FolderListing> levels = {list_folder(top)};
  while (levels.size() < max_levels && is_wrapper(levels.back(), around))
    levels.push_back(list_folder(levels.back().image_folders.front()));
  for (const FolderListing& level : levels) {
    if (!around.has_chosen_table) append(around.tables, tables_in(level));
  }

  const FolderListing& folder = levels.back();
  const bool are_all_known = count_known(folder.image_folders, around) == folder.image_folders.size();
  if (const auto splits = are_all_known ? std::nullopt : find_splits(folder, !around.tables.empty())) {
    Reading reading = read_splits(*splits, around);
    account_for_rest(reading, levels, reading.train.has_value());
    return reading;
  }
  if (!folder.image_folders.empty() && !around.has_chosen_table) {
    Reading reading = read_classes(folder, around);
    const SplitName name = levels.size() > 1 ? split_name(folder.path.filename().string()) : SplitName();
    if (name.split == Split::test && name.is_standard) std::swap(reading.train, reading.test);
    levels.pop_back();
    account_for_rest(reading, levels, name.split == Split::train);
    return reading;
  }
  Reading reading = read_flat(top, around);
  if (reading.train || around.has_chosen_table || levels.size() == 1) return reading;
  reading = read_class_folders(levels.front());
  reading.tables = around.tables;
  reading.is_one_folder = true;
  return reading;
}

/// Kaggle keeps train.csv beside train/, not in it.
Paths tables_beside(const fs::path& folder) {
  Paths tables;
  std::error_code ignored;
  for (const fs::directory_entry& entry : visible_entries((folder / "..").lexically_normal(), ignored)) {
    const fs::path file = entry.path().lexically_normal();
    if (may_be_label_table(file) && (is_named_for_labels(file) || split_of_table(file) != Split::none))
      tables.push_back(file);
  }
  std::sort(tables.begin(), tables.end());
  return tables;
}

FolderLayout read_chosen_table(const fs::path& table, Surroundings around) {
  fs::path folder = table.has_parent_path() ? table.parent_path() : ".";
  // As in annotations/train.csv.
  if (const FolderListing own = list_folder(folder); own.image_folders.empty() && own.pictures.empty())
    folder = (folder / "..").lexically_normal();
  around.tables = {table};
  around.has_chosen_table = true;
  // A test set's table labels only its own split.
  Paths own = split_of_table(table) == Split::test ? list_folder(folder).image_folders : Paths();
  std::erase_if(own, [&](const fs::path& inner) {
    return split_name(inner.filename().string()).split != Split::test || !table_rank(table, inner, Split::test);
  });
  const Reading reading = own.empty() ? read_folder(folder, around) : read_flat(own.front(), around);
  if (!reading.train && !reading.test) fail_unlabelled(folder, around.tables);
  return static_cast<const FolderLayout&>(reading);
}

}  // namespace

bool is_table_file(const fs::path& path) {
  std::error_code ignored;
  const std::string extension = lower_case(path.extension().string());
  return fs::is_regular_file(path, ignored) && (extension == ".csv" || extension == ".tsv" || may_be_label_table(path));
}

FolderLayout read_layout(const fs::path& source, const std::vector<std::string>& known_classes) {
  Surroundings around{known_classes};
  if (is_table_file(source)) return read_chosen_table(source, around);
  Reading reading = read_folder(source, around);
  if (reading.is_one_folder || (!reading.train && !reading.test)) {
    if (std::any_of(reading.tables.begin(), reading.tables.end(), is_named_for_labels))
      fail_unlabelled(source, reading.tables);
    around.tables = tables_beside(source);
    around.split = split_name(name_of(source)).split;
    Reading from_beside = read_flat(source, around);
    if (from_beside.train) {
      reading = std::move(from_beside);
    } else if (!reading.train) {
      fail_unlabelled(source, reading.tables);
    }
  }
  return std::move(static_cast<FolderLayout&>(reading));
}

}  // namespace tessera::detail
