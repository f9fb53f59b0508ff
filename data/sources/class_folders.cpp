// Labels from the names of subfolders.

#include <algorithm>
#include <map>
#include <set>

#include "core/errors/fail.h"
#include "data/sources/class_names.h"
#include "data/sources/folder_reading.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

void warn_about_nesting(Reading& reading, const ImageList& list) {
  // For each class, its first subfolder. One alone, as Tiny ImageNet's images/, divides nothing.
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

/// Not one that only describes the images, as metadata.csv and a train.csv of folds do.
bool claims_labels(const TableLabels& labels) {
  return is_named_for_labels(labels.table) ||
         (split_of_table(labels.table) == Split::train && (labels.column.empty() || is_label_heading(labels.column)));
}

/// Class folders win over a table that agrees with them. One that does not may know better, as where the folders are
/// only batches of files.
/// Returns whether the table is to be used.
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

}  // namespace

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

}  // namespace tessera::detail
