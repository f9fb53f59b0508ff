#pragma once

#include <string_view>

#include "data/sources/folder_layout.h"
#include "data/sources/label_table.h"
#include "data/sources/splits.h"

// The steps of `read_layout`: each way in which one split may be labelled, and the account of what is left out.
namespace tessera::detail {

/// What the levels above a folder say about it.
struct Surroundings {
  std::vector<std::string> known_classes;
  Paths tables{};
  bool has_chosen_table = false;  ///< The user gave the one in `tables`.
  Split split = Split::none;
  std::string label_column{};  ///< Of the training set's table.
};

/// A layout that may have no list.
struct Reading : FolderLayout {
  Paths tables;  ///< Those that were tried.
  std::string label_column;
  bool is_one_folder = false;  ///< Its one class is the name of its only subfolder, which may be no label at all.
  bool is_by_chance = false;   ///< Its table gives all images one label, or is about other images.
};

void append(auto& to, const auto& more) { to.insert(to.end(), more.begin(), more.end()); }

/// Lists the paths as skipped, with one warning for them all.
void leave_out(Reading& reading, const Paths& paths, std::string_view what, std::string_view why);
/// For pictures and broken links; `why` is about the pictures.
void leave_out_unreadable(Reading& reading, const Paths& paths, std::string_view why);
[[noreturn]] void fail_broken_link(const std::filesystem::path& link, std::string_view what);

// class_folders.cpp

/// How many of the folders are named as known classes.
size_t count_known(const Paths& folders, const Surroundings& around);
Reading read_class_folders(const FolderListing& folder);
/// The same, unless a table shows that the subfolders are no classes.
Reading read_classes(const FolderListing& folder, Surroundings around);

// flat_images.cpp

/// Also of "." and of a path that ends in a slash.
std::string name_of(const std::filesystem::path& folder);
Split split_of_table(const std::filesystem::path& table);
bool is_named_for_labels(const std::filesystem::path& table);
/// The lowest is tried first. Unset for a table of another split, as val.csv is for test/.
std::optional<int> table_rank(const std::filesystem::path& table, const std::filesystem::path& folder, Split split);
/// From the first of the surrounding tables that labels any. Throws InputError if two of one rank do.
std::optional<TableLabels> labels_from_tables(const std::filesystem::path& folder, const Paths& images,
                                              const Surroundings& around);
Reading reading_of(const TableLabels& labels, const FoundImages& found, const std::optional<TableLabels>& test = {});
/// Labels the images at any depth by a table, or else by their names.
Reading read_flat(const std::filesystem::path& folder, const Surroundings& around);

}  // namespace tessera::detail
