#pragma once

#include <optional>

#include "data/sources/folder_listing.h"
#include "data/sources/image_list.h"

// Labels from a CSV file, one of whose columns names image files.
namespace tessera::detail {

struct TableLabels {
  std::filesystem::path table;
  /// The labelled images, in the order given. Classes are in order of name, or of value if all are whole numbers.
  ImageList list;
  std::string column{};  ///< The heading of the labels; empty if the table has no header.
  Paths missing{};       ///< Files that rows name, and that are not among the images.
  std::vector<std::string> warnings{};
};

/// The images that a table may name.
struct TableImages {
  std::filesystem::path folder;
  Paths wanted;  ///< Those in `folder`.
  /// Those of other splits that share the table. A name that fits both kinds means a wanted image, unless
  /// `others_come_first`.
  Paths others{};
  bool others_come_first = false;
};

/// What is known of the labels before a table is read.
struct ExpectedLabels {
  /// A column with one of these is preferred.
  std::vector<std::string> classes{};
  /// If set, a table with a header has labels only under this heading or a usual one, or in a column with `classes`.
  std::string column{};
};

/// Judged by its name: a .csv or .tsv file, or a .txt file such as labels.txt or train.txt, but no sample submission.
bool may_be_label_table(const std::filesystem::path& file);

/// Unset if the table labels none of the wanted images. Throws InputError where the table can be read in two ways, or
/// contradicts itself.
std::optional<TableLabels> read_label_table(const std::filesystem::path& table, const TableImages& images,
                                            const ExpectedLabels& expected);

/// Such as "label", "Class" and "category_id".
bool is_label_heading(const std::string& heading);

}  // namespace tessera::detail
