// Labels for images that lie in no class folders: from the right one of the tables around them, or from their names.

#include <algorithm>
#include <map>
#include <set>

#include "core/errors/fail.h"
#include "data/sources/folder_reading.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

/// A table that is named for no split may list them all, and their files may have the same names.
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

/// Only the form cat.0.jpg counts, as IMG_1.jpg beside DSC_2.jpg means no classes.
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

}  // namespace

std::string name_of(const fs::path& folder) {
  return (fs::absolute(folder) / "").lexically_normal().parent_path().filename();
}

Split split_of_table(const fs::path& table) { return split_name(table.stem().string()).split; }

bool is_named_for_labels(const fs::path& table) {
  return lower_case(table.stem().string()).find("label") != std::string::npos;
}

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

Reading reading_of(const TableLabels& labels, const FoundImages& found, const std::optional<TableLabels>& test) {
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

}  // namespace tessera::detail
