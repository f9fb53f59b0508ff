// A folder is read from the top down. Folders that only wrap another are passed through. The first level with several
// image folders holds either splits, each of which is read in the same way, or classes. Where there is no such level
// the images are flat, and their labels come from a table or from their names.

#include "data/sources/folder_layout.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "core/errors/fail.h"
#include "data/sources/class_names.h"
#include "data/sources/label_table.h"
#include "data/sources/splits.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t max_levels = 16;
constexpr size_t most_tables_in_subfolder = 16;

/// What the levels above a folder say about it.
struct Surroundings {
  std::vector<std::string> known_classes;
  Paths tables{};
  bool has_chosen_table = false;  ///< The user gave the one in `tables`.
  Split split = Split::none;
  std::string label_column{};  ///< Of the training set's table.
};

/// The result of reading one folder. Unlike a finished layout, it may have no list.
struct Reading : FolderLayout {
  Paths tables;  ///< The tables that were tried.
  std::string label_column;
  bool is_one_folder = false;  ///< Its one class is the name of its only subfolder, which may be no label at all.
  bool is_by_chance = false;   ///< Its table gives all images one label, or is about other images.
};

void append(auto& to, const auto& more) { to.insert(to.end(), more.begin(), more.end()); }

// What is left out

/// Lists the paths as skipped, with one warning for them all.
void leave_out(Reading& reading, const Paths& paths, std::string_view what, std::string_view why) {
  if (paths.empty()) return;
  append(reading.skipped, paths);
  reading.warnings.push_back(text("{} {} are left out, such as {}; {}", paths.size(), what, paths.front(), why));
}

/// `paths` are pictures and broken links, and `why` is about the pictures.
void leave_out_unreadable(Reading& reading, const Paths& paths, std::string_view why) {
  Paths pictures;
  Paths links;
  for (const fs::path& path : paths) (is_named_as_picture(path) ? pictures : links).push_back(path);
  std::sort(pictures.begin(), pictures.end());
  leave_out(reading, pictures, "pictures", why);
  leave_out(reading, links, "broken links", "fix them if they should point to images");
}

[[noreturn]] void fail_broken_link(const fs::path& link, std::string_view what) {
  std::error_code ignored;
  fail<InputError>("'{}' is a broken link to '{}', so {} would be missing; fix the link, or remove it", link,
                   fs::read_symlink(link, ignored), what);
}

// Labels from a table, or from file names

/// This also works for "." and for a path that ends in a slash.
std::string name_of(const fs::path& folder) {
  return (fs::absolute(folder) / "").lexically_normal().parent_path().filename();
}

Split split_of_table(const fs::path& table) { return split_name(table.stem().string()).split; }

bool is_named_for_labels(const fs::path& table) {
  return lower_case(table.stem().string()).find("label") != std::string::npos;
}

/// Tables of lower rank are tried first. Unset for another split's table, as val.csv is for test/.
std::optional<int> table_rank(const fs::path& table, const fs::path& folder, Split split) {
  const SplitName name = split_name(table.stem().string());
  const SplitName own = split_name(name_of(folder));
  const int by_label = is_named_for_labels(table) ? 0 : 1;
  if (name.split == Split::none)
    return split == Split::test && own.split != Split::test ? std::optional<int>() : 100 + by_label;
  if (split == Split::none) return (name.split == Split::train ? 0 : 200 + 2 * name.rank) + by_label;
  if (name.split != split) return {};
  const auto is_validation = [](const SplitName& one) { return one.rank <= split_name("validation").rank; };
  if (own.split == Split::test && is_validation(name) != is_validation(own)) return {};
  return 2 * name.rank + by_label;
}

/// A table whose name gives no split may list all splits, and files in different splits may have the same name.
TableImages images_for(const fs::path& table, const fs::path& folder, const Paths& images, Split split) {
  TableImages result{folder, images};
  fs::path base = fs::absolute(table).lexically_normal().parent_path();
  const fs::path own = fs::absolute(folder).lexically_normal();
  if (split == Split::none || split_of_table(table) != Split::none || is_within(base, own)) return result;
  if (!is_within(own, base)) base = base.parent_path();
  for (const fs::path& sibling : list_folder(base).image_folders) {
    if (!is_within(own, sibling) && split_name(sibling.filename().string()).split != Split::none)
      append(result.others, find_images(sibling).images);
  }
  result.others_come_first = split != Split::train;
  return result;
}

/// Uses the first of the surrounding tables that labels any image. Throws InputError if two of one rank do.
std::optional<TableLabels> labels_from_tables(const fs::path& folder, const Paths& images, const Surroundings& around) {
  std::map<int, Paths> by_rank;
  for (const fs::path& table : around.tables) {
    const std::optional<int> rank = table_rank(table, folder, around.split);
    if (rank) by_rank[*rank].push_back(table);
  }
  for (const auto& [rank, tables] : by_rank) {
    std::optional<TableLabels> chosen;
    for (const fs::path& table : tables) {
      auto labels = read_label_table(table, images_for(table, folder, images, around.split),
                                     {around.known_classes, around.label_column});
      if (labels && chosen) {
        fail<InputError>("both '{}' and '{}' label the images in '{}'; give the one to use in place of the folder",
                         chosen->table, table, folder);
      }
      if (labels) chosen = std::move(labels);
    }
    if (chosen) return chosen;
  }
  return {};
}

/// Only the form cat.0.jpg counts, because the prefixes of IMG_1.jpg and DSC_2.jpg are not classes.
std::optional<ImageList> labels_from_names(const fs::path& folder, const Paths& images) {
  std::map<std::string, int64_t> places;
  for (const fs::path& image : images) {
    const std::string number = image.stem().extension().string();
    const std::string name = image.stem().stem().string();
    const bool is_word = name.find_first_of("0123456789.") == std::string::npos;
    if (!is_word || number.size() < 2 || number.find_first_not_of("0123456789", 1) != std::string::npos) return {};
    places.emplace(name, 0);
  }
  if (places.size() < 2) return {};
  ImageList list{folder};
  for (auto& [name, place] : places) {
    place = std::ssize(list.classes);
    list.classes.push_back(name);
  }
  for (const fs::path& image : images) list.files.push_back({image, places[image.stem().stem().string()]});
  return list;
}

/// Two tables, such as train.csv and val.csv, may divide one folder.
std::optional<TableLabels> test_table(const TableLabels& train, const Paths& images, Surroundings around) {
  if (around.split == Split::test || split_of_table(train.table) != Split::train) return {};
  const bool is_train_folder = around.split == Split::train;
  around.split = Split::test;
  around.label_column = train.column;
  std::optional<TableLabels> test = labels_from_tables(train.list.folder, images, around);
  if (!test || test->list.classes.size() < 2) return {};
  // It may list another folder, whose files have the same names.
  const bool overlaps = train.list.files.size() + test->list.files.size() > images.size();
  return is_train_folder && overlaps ? std::nullopt : test;
}

Reading reading_of(const TableLabels& labels, const FoundImages& found, const std::optional<TableLabels>& test = {}) {
  Reading reading;
  reading.train = labels.list;
  reading.label_column = labels.column;
  std::set<fs::path> labelled;
  const auto account_for = [&](const TableLabels& one) {
    for (const LabelledFile& file : one.list.files) labelled.insert(file.path);
    append(reading.warnings, one.warnings);
    leave_out(reading, one.missing, text("rows of {}", one.table), "no JPEG or PNG file has that name");
  };
  account_for(labels);
  if (test) {
    account_for(*test);
    reading.test = test->list;
    if (const size_t both = labels.list.files.size() + test->list.files.size() - labelled.size(); both > 0) {
      reading.warnings.push_back(
          text("{} images of {} are training images too, as {} lists them", both, test->table, labels.table));
    }
  }
  Paths unlabelled = found.images;
  std::erase_if(unlabelled, [&](const fs::path& image) { return labelled.contains(image); });
  const bool covers_few = split_of_table(labels.table) == Split::none && unlabelled.size() > labelled.size();
  reading.is_by_chance = covers_few || labels.list.classes.size() < 2;
  leave_out(reading, unlabelled, "images", text("{} gives them no label", labels.table));
  leave_out_unreadable(reading, found.skipped, "only JPEG and PNG files count");
  return reading;
}

/// Labels the images at any depth by a table, or else by their names.
Reading read_flat(const fs::path& folder, const Surroundings& around) {
  const FoundImages found = find_images(folder);
  if (found.images.empty()) return {};
  if (const std::optional<TableLabels> labels = labels_from_tables(folder, found.images, around))
    return reading_of(*labels, found, test_table(*labels, found.images, around));
  Reading reading;
  reading.tables = around.tables;
  if (!around.has_chosen_table) reading.train = labels_from_names(folder, found.images);
  if (reading.train) leave_out_unreadable(reading, found.skipped, "only JPEG and PNG files count");
  return reading;
}

// Labels from class folders

void warn_about_nesting(Reading& reading, const ImageList& list) {
  // The first subfolder of each class. A single subfolder, such as Tiny ImageNet's images/, needs no warning.
  std::map<int64_t, std::string> subfolders;
  const LabelledFile* divided = nullptr;
  const LabelledFile* misplaced = nullptr;
  for (const LabelledFile& file : list.files) {
    const std::string& name = list.classes[file.label];
    const fs::path inner = file.path.lexically_relative(list.folder / name).parent_path();
    if (inner.empty()) continue;
    const std::string subfolder = inner.begin()->string();
    if (subfolder != name && std::binary_search(list.classes.begin(), list.classes.end(), subfolder)) misplaced = &file;
    const bool is_second = subfolders.emplace(file.label, inner.string()).first->second != inner.string();
    if (is_second && (divided == nullptr || split_name(name).is_standard)) divided = &file;
  }
  if (misplaced != nullptr) {
    reading.warnings.push_back(
        text("{} counts as class '{}', though it lies in a folder that is named as another class", misplaced->path,
             list.classes[misplaced->label]));
  }
  if (divided == nullptr) return;
  const std::string& name = list.classes[divided->label];
  reading.warnings.push_back(
      text("{} counts as class '{}'; if its own folder is the class, give {} instead, or name the splits train and val",
           divided->path, name, list.folder / name));
}

/// False for a table that only describes the images, as metadata.csv and a train.csv of folds do.
bool claims_labels(const TableLabels& labels) {
  return is_named_for_labels(labels.table) ||
         (split_of_table(labels.table) == Split::train && (labels.column.empty() || is_label_heading(labels.column)));
}

/// Class folders win over a table that agrees with them. A table that disagrees may be right, for example if the
/// folders are only batches of files. Returns whether the table is to be used.
bool table_overrules(Reading& reading, const TableLabels& labels) {
  const ImageList& folders = *reading.train;
  const std::vector<int64_t> namesakes = match_classes(labels.list.classes, folders.classes);
  std::map<fs::path, int64_t> folder_of;
  for (const LabelledFile& file : folders.files) folder_of[file.path] = file.label;
  std::set<std::pair<int64_t, int64_t>> pairs;
  std::set<int64_t> used_folders;
  std::vector<const LabelledFile*> differing;
  for (const LabelledFile& file : labels.list.files) {
    const auto folder = folder_of.find(file.path);
    if (folder == folder_of.end()) continue;
    pairs.emplace(file.label, folder->second);
    used_folders.insert(folder->second);
    if (namesakes[file.label] != folder->second) differing.push_back(&file);
  }
  if (differing.empty()) return false;
  const bool cuts_across = pairs.size() > labels.list.classes.size();
  const bool has_namesakes = std::count(namesakes.begin(), namesakes.end(), no_class) < std::ssize(namesakes);
  if (!has_namesakes && used_folders.size() == 1) return labels.list.classes.size() > 1;
  if (!has_namesakes && !cuts_across && pairs.size() == used_folders.size()) return false;
  const std::string difference =
      text("{} gives {} images another label than their folder's name, such as '{}' for {}", labels.table,
           differing.size(), labels.list.classes[differing.front()->label], differing.front()->path);
  if (cuts_across && claims_labels(labels) && 2 * differing.size() > labels.list.files.size()) {
    fail<InputError>("{}; to use the table, give it in place of the folder, and to use the folders, move it away",
                     difference);
  }
  reading.warnings.push_back(difference + "; the folders count, unless you give the table in place of the folder");
  return false;
}

/// How many of the folders are named as known classes.
size_t count_known(const Paths& folders, const Surroundings& around) {
  std::vector<std::string> names;
  for (const fs::path& folder : folders) names.push_back(folder.filename().string());
  const std::vector<int64_t> places = match_classes(names, around.known_classes);
  return places.size() - std::count(places.begin(), places.end(), no_class);
}

Reading read_class_folders(const FolderListing& folder) {
  Paths unreadable = folder.pictures;
  for (const fs::path& link : folder.broken_links) {
    if (!link.has_extension()) fail_broken_link(link, "its class");
    unreadable.push_back(link);
  }
  Reading reading;
  ImageList& list = reading.train.emplace(ImageList{folder.path});
  std::map<fs::path, fs::path> by_target;
  for (const fs::path& inner : folder.image_folders) {
    const FoundImages found = find_images(inner);
    std::error_code ignored;
    if (const auto [first, is_new] = by_target.emplace(fs::canonical(inner, ignored), inner); !is_new) {
      fail<InputError>("'{}' and '{}' are one folder, whose images would get two labels; remove the link",
                       first->second, inner);
    }
    for (const fs::path& image : found.images) list.files.push_back({image, std::ssize(list.classes)});
    list.classes.push_back(inner.filename().string());
    append(unreadable, found.skipped);
  }
  std::vector<std::string> no_classes;
  for (const fs::path& inner : folder.other_folders) {
    append(unreadable, find_images(inner).skipped);
    no_classes.push_back(inner.filename().string());
    if (std::error_code ignored; visible_entries(inner, ignored).empty()) reading.skipped.push_back(inner);
  }
  leave_out_unreadable(reading, unreadable, "only JPEG and PNG files inside class folders count");
  if (!no_classes.empty()) {
    reading.warnings.push_back(text("these folders in {} hold no JPEG or PNG file, so they are not classes: {}",
                                    folder.path, some_names(no_classes)));
  }
  std::set<Split> splits;
  for (const std::string& name : list.classes) {
    if (const SplitName meaning = split_name(name); meaning.is_standard) splits.insert(meaning.split);
  }
  // Two classes may well be valid and invalid, or control and test.
  if (splits.size() > 1 || (splits.contains(Split::test) && list.classes.size() > 2)) {
    reading.warnings.push_back(
        text("every folder in {} counts as a class ({}); if some are splits, keep them apart from the classes",
             folder.path, some_names(list.classes)));
  }
  warn_about_nesting(reading, list);
  return reading;
}

/// Reads class folders, unless a table shows that the subfolders are not classes.
Reading read_classes(const FolderListing& folder, Surroundings around) {
  Reading reading = read_class_folders(folder);
  std::erase_if(around.tables, [](const fs::path& table) {
    const bool is_metadata = lower_case(table.stem().string()).ends_with("metadata");
    return !is_named_for_labels(table) && split_of_table(table) != Split::train && !is_metadata;
  });
  if (around.tables.empty() || count_known(folder.image_folders, around) > 0) return reading;
  const FoundImages found = find_images(folder.path);
  std::optional<TableLabels> labels;
  try {
    labels = labels_from_tables(folder.path, found.images, around);
  } catch (const InputError& error) {
    reading.warnings.push_back(text("the folders give the labels, as a table cannot be used: {}", error.what()));
  }
  if (!labels) return reading;
  const std::vector<LabelledFile>& files = labels->list.files;
  const auto lies_beside = [&](const LabelledFile& file) {
    return !file.path.lexically_relative(folder.path).has_parent_path();
  };
  const bool is_flat = 2 * std::count_if(files.begin(), files.end(), lies_beside) > std::ssize(files);
  return is_flat || table_overrules(reading, *labels) ? reading_of(*labels, found) : reading;
}

// The walk from the top folder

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
    reading.warnings.push_back(text("{} is not named as a split, so it is left out", *stray));
  return reading;
}

bool is_wrapper(const FolderListing& folder, const Surroundings& around) {
  if (folder.image_folders.size() != 1) return false;
  // A test set may have only one of the classes.
  return count_known(folder.image_folders, around) == 0 ||
         count_known(list_folder(folder.image_folders.front()).image_folders, around) > 0;
}

/// What lies beside the splits and wrappers is not used, so the user is warned about it.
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
