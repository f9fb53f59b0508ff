#include "data/sources/label_table.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>
#include <span>
#include <unordered_map>

#include "core/errors/fail.h"
#include "data/sources/class_names.h"
#include "data/sources/splits.h"
#include "data/text/csv.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;
using Columns = std::vector<size_t>;

// Headings are compared in lower case, without spaces and punctuation.
constexpr std::array file_headings = {"file",    "filename",  "filenames", "filepath",  "fname", "path",
                                      "image",   "images",    "imageid",   "imagename", "img",   "imagepath",
                                      "imgname", "imagefile", "id",        "name"};
constexpr std::array label_headings = {"label",   "labels", "class",    "classes",    "classname", "labelname",
                                       "classid", "target", "category", "categoryid", "labelid",   "y"};
constexpr std::array index_headings = {"", "index", "unnamed0", "unnamed01"};
constexpr std::array split_headings = {"split", "set", "subset", "usage", "partition", "isvalid", "dataset"};
/// How pandas, R and spreadsheets write a missing value.
constexpr std::array missing_values = {"", "NaN", "nan", "NA", "N/A", "#N/A", "<NA>", "NULL"};
/// A column with this many labels, all different, holds captions or measurements.
constexpr size_t too_many_to_differ = 20;

constexpr size_t longest_path = 4096;

std::string without_extension(const std::string& path) {
  return is_named_as_picture(path) ? path.substr(0, path.rfind('.')) : path;
}

std::string loose_path(const std::string& path) {
  std::string key = lower_case(without_extension(path));
  // pandas appends ".0" to whole numbers if their column has a missing value.
  const size_t digits = key.size() - (key.ends_with(".0") ? 2 : 0);
  if (digits == 0 || key.find_first_not_of("0123456789") < digits) return key;
  key.resize(digits);
  return key.substr(std::min(key.find_first_not_of('0'), digits - 1));
}

/// Finds the image that a table's cell means: by its name or the end of its path, with or without the extension.
/// Failing that, letter case, the extension and leading zeros, which spreadsheets drop, may differ.
class ImageIndex {
 public:
  static constexpr int64_t none = -1;

  struct Match {
    int64_t image = none;  ///< Counts the wanted images, and then the others.
    int64_t rival = none;  ///< An image that fits as well.
  };

  /// `base` is the table's folder.
  ImageIndex(const TableImages& images, const std::filesystem::path& base);

  Match find(const std::string& cell) const;

 private:
  struct Entry {
    Match match;
    std::pair<bool, int64_t> precedence;  ///< The lower wins: whether the image yields, and then its depth.
  };
  using Entries = std::unordered_map<std::string, Entry>;

  void add(const std::filesystem::path& relative, int64_t image, bool yields);

  Entries exact_;
  Entries loose_;
  std::vector<std::string> subfolders_;  ///< Of `base`, sorted.
};

ImageIndex::ImageIndex(const TableImages& images, const fs::path& base) {
  const fs::path root = fs::absolute(base).lexically_normal();
  const fs::path here = fs::current_path();
  int64_t count = 0;
  for (const Paths* group : {&images.wanted, &images.others}) {
    const bool yields = (group == &images.wanted) == images.others_come_first;
    for (const fs::path& path : *group) add((here / path).lexically_normal().lexically_relative(root), count++, yields);
  }
  std::error_code ignored;
  for (const fs::directory_entry& entry : visible_entries(root, ignored)) {
    if (entry.is_directory(ignored)) subfolders_.push_back(as_utf8(entry.path().filename().string()));
  }
  std::sort(subfolders_.begin(), subfolders_.end());
}

void ImageIndex::add(const fs::path& relative, int64_t image, bool yields) {
  std::string path = as_utf8(relative.string());
  const Entry entry{{image}, {yields, std::count(path.begin(), path.end(), '/')}};
  const auto enter = [&](Entries& entries, const std::string& key) {
    Entry& held = entries.emplace(key, entry).first->second;
    if (entry.precedence < held.precedence) held = entry;
    if (entry.precedence == held.precedence && held.match.image != image) held.match.rival = image;
  };
  for (size_t slash = 0; slash != std::string::npos; path.erase(0, slash + 1)) {
    enter(exact_, path);
    enter(exact_, without_extension(path));
    enter(loose_, loose_path(path));
    slash = path.find('/');
  }
}

ImageIndex::Match ImageIndex::find(const std::string& cell) const {
  if (cell.size() > longest_path) return {};
  std::string path = as_utf8(cell);
  std::replace(path.begin(), path.end(), '\\', '/');
  // The path may have been written on another machine, so leading folders are dropped until the rest fits.
  while (true) {
    if (const auto found = exact_.find(path); found != exact_.end()) return found->second.match;
    if (const auto found = loose_.find(loose_path(path)); found != loose_.end()) return found->second.match;
    const size_t slash = path.find('/');
    // But test/1.jpg is not train/1.jpg.
    if (slash == std::string::npos || std::binary_search(subfolders_.begin(), subfolders_.end(), path.substr(0, slash)))
      return {};
    path.erase(0, slash + 1);
  }
}

bool is_among(const std::string& word, const auto& words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::string heading_key(const std::string& heading) {
  std::string key = lower_case(heading);
  std::erase_if(key, [](char letter) { return std::string_view(" _-.:#").find(letter) != std::string_view::npos; });
  return key;
}

const std::string& cell(const CsvRow& row, size_t column) {
  static const std::string blank;
  return column < row.cells.size() ? row.cells[column] : blank;
}

/// Up to its last cell that is not empty.
size_t width_of(const CsvRow& row) {
  size_t width = row.cells.size();
  while (row.cells[width - 1].empty()) --width;
  return width;
}

/// With a decimal point or comma.
std::optional<double> number_in(std::string word) {
  std::replace(word.begin(), word.end(), ',', '.');
  double value = 0;
  const auto [stop, error] = std::from_chars(word.data(), word.data() + word.size(), value, std::chars_format::fixed);
  const bool is_number = error == std::errc() && stop == word.data() + word.size();
  return is_number && word.find_first_of("nN") == std::string::npos ? std::optional(value) : std::nullopt;
}

/// "1.0" is the class 1.
std::string class_name(const std::string& label) {
  const bool has_zero_fraction = label.ends_with(".0") || label.ends_with(",0");
  return has_zero_fraction && number_in(label) ? label.substr(0, label.size() - 2) : label;
}

/// Reads a table in three steps: the column that names images, by how many it names; the header, which is above the
/// first row that names one; and the labels, which are the column so headed, or the only one that can be.
class TableReader {
 public:
  TableReader(const fs::path& table, const TableImages& images)
      : table_(table),
        images_(images),
        rows_(read_csv_rows(table)),
        index_(images, fs::absolute(table).parent_path()) {}

  std::optional<TableLabels> read(const ExpectedLabels& expected) {
    if (!find_file_column()) return {};
    const std::optional<size_t> column = find_label_column(expected);
    if (!column) return {};
    TableLabels labels{.table = table_, .list = {images_.folder}, .column = cell(header_, *column)};
    const std::vector<const CsvRow*> rows = rows_by_image(*column, labels.missing);
    number_classes(rows, *column, labels);
    if (labels.list.files.empty()) return {};
    for (const std::string& heading : header_.cells) {
      if (heading == labels.column || !is_among(heading_key(heading), split_headings)) continue;
      labels.warnings.push_back(
          text("the column '{}' of '{}' is not used; to choose the test set, divide the table "
               "into train.csv and val.csv",
               heading, table_));
    }
    return labels;
  }

 private:
  struct Hits {
    std::vector<std::pair<size_t, int64_t>> images;  ///< A row, and the image that it names.
    size_t distinct = 0;
    bool has_extensions = false;
  };

  std::map<size_t, Hits> hits_by_column() const {
    std::map<size_t, Hits> columns;
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (size_t column = 0; column < rows_[row].cells.size(); ++column) {
        const std::string& name = rows_[row].cells[column];
        const int64_t image = index_.find(name).image;
        if (image == ImageIndex::none) continue;
        Hits& hits = columns[column];
        // Once names have extensions, a bare number above them was a heading, as pandas writes by default.
        if (!hits.has_extensions && is_named_as_picture(name)) {
          hits.has_extensions = true;
          if (hits.images.size() == 1 && hits.images[0].first == 0) hits.images.clear();
        }
        hits.images.emplace_back(row, image);
      }
    }
    for (auto& [column, hits] : columns) {
      std::set<int64_t> distinct;
      for (const auto& [row, image] : hits.images) distinct.insert(image);
      hits.distinct = distinct.size();
    }
    return columns;
  }

  /// Titles may stand above it, and rows for missing files below it.
  void find_header(size_t first_hit) {
    const auto above = std::span(rows_).first(first_hit);
    auto header = std::find_if(above.begin(), above.end(), [](const CsvRow& row) {
      return width_of(row) > 1 && std::any_of(row.cells.begin(), row.cells.end(), [](const std::string& word) {
               return is_among(heading_key(word), file_headings) || is_among(heading_key(word), label_headings);
             });
    });
    if (header == above.end()) {
      header = std::find_if(above.begin(), above.end(), [&](const CsvRow& row) {
        return width_of(row) >= width_of(rows_[first_hit]) &&
               std::none_of(row.cells.begin(), row.cells.end(), is_named_as_picture);
      });
    }
    header_ = header == above.end() ? CsvRow() : *header;
    body_ = std::span(rows_).subspan(header == above.end() ? 0 : header - above.begin() + 1);
  }

  bool find_file_column() {
    const std::map<size_t, Hits> columns = hits_by_column();
    if (columns.empty()) return false;
    size_t most = 0;
    size_t first_hit = 0;
    for (const auto& [column, hits] : columns) {
      if (hits.distinct > most) first_hit = hits.images.front().first;
      most = std::max(most, hits.distinct);
    }
    find_header(first_hit);

    // Where files are numbered, an index or the labels name some of them too.
    const auto merit = [&](size_t column) {
      const Hits& hits = columns.at(column);
      const std::string heading = heading_key(cell(header_, column));
      const bool is_other = has_header() && (is_among(heading, index_headings) || is_among(heading, label_headings));
      return std::tuple(hits.has_extensions, !is_other && 2 * hits.distinct > most, is_among(heading, file_headings),
                        has_header() ? hits.distinct : 2 * hits.distinct / (most + 1));
    };
    file_column_ = std::max_element(columns.begin(), columns.end(), [&](const auto& a, const auto& b) {
                     return merit(a.first) < merit(b.first);
                   })->first;
    const Hits& chosen = columns.at(file_column_);
    for (const auto& [column, hits] : columns) {
      if (merit(column) != merit(file_column_) || hits.images == chosen.images) continue;
      fail<InputError>("'{}': both {} and {} name images; name the right column `filename`", table_,
                       column_name(file_column_), column_name(column));
    }
    find_header(chosen.images.front().first);
    for (const auto& [row, image] : chosen.images) named_rows_.push_back(&rows_[row]);
    return true;
  }

  /// For each row that names an image, the first such row with the same value.
  std::vector<size_t> grouping(size_t column) const {
    std::map<std::string_view, size_t> firsts;
    std::vector<size_t> groups;
    groups.reserve(named_rows_.size());
    for (const CsvRow* row : named_rows_)
      groups.push_back(firsts.emplace(cell(*row, column), groups.size()).first->second);
    return groups;
  }

  /// True of an index column, for example, or of another name for the file.
  bool is_unique(size_t column) const {
    const std::vector<size_t> groups = grouping(column);
    return std::set(groups.begin(), groups.end()).size() == groups.size();
  }

  /// If the columns are a class each, with a 1 in at most one of them, rewrites the first as a column of labels.
  bool merge_one_hot(const Columns& columns) {
    if (columns.size() < 2 || columns.back() >= header_.cells.size()) return false;
    std::vector<std::string> labels;
    for (const CsvRow* row : named_rows_) {
      std::string& label = labels.emplace_back();
      for (const size_t column : columns) {
        const std::optional<double> value = number_in(cell(*row, column));
        if (value == 0) continue;
        if (value != 1 || !label.empty()) return false;
        label = cell(header_, column);
      }
    }
    for (size_t i = 0; i < labels.size(); ++i) rows_[named_rows_[i] - rows_.data()].cells[columns.front()] = labels[i];
    header_.cells.at(columns.front()) = "label";
    return true;
  }

  std::vector<std::string> values_of(size_t column) const {
    std::set<std::string> values;
    for (const CsvRow* row : named_rows_) values.insert(class_name(cell(*row, column)));
    values.erase("");
    return {values.begin(), values.end()};
  }

  bool has_any_class(size_t column, const std::vector<std::string>& classes) const {
    // Numbers would match a column of sizes or ages as well.
    std::vector<std::string> names = values_of(column);
    std::erase_if(names, number_in);
    return std::ranges::any_of(match_classes(names, classes), [](int64_t place) { return place != no_class; });
  }

  bool names_splits(size_t column) const {
    return std::ranges::all_of(values_of(column),
                               [](const std::string& value) { return split_name(value).split != Split::none; });
  }

  std::optional<size_t> find_label_column(const ExpectedLabels& expected) {
    const std::string& wanted_heading = expected.column;
    std::set<size_t> filled;
    for (const CsvRow* row : named_rows_) {
      for (size_t column = 0; column < row->cells.size(); ++column) {
        if (column != file_column_ && !row->cells[column].empty()) filled.insert(column);
      }
    }
    Columns columns(filled.begin(), filled.end());
    const auto prefer = [&](const auto& is_better) {
      Columns better;
      std::copy_if(columns.begin(), columns.end(), std::back_inserter(better), is_better);
      if (!better.empty()) columns = better;
      return !better.empty();
    };
    const auto key = [&](size_t column) { return heading_key(cell(header_, column)); };
    std::erase_if(columns, [&](size_t column) {
      return has_header() && is_among(key(column), index_headings) &&
             (column >= header_.cells.size() || is_unique(column));
    });
    const bool is_headed = (!wanted_heading.empty() &&
                            prefer([&](size_t column) { return key(column) == heading_key(wanted_heading); })) ||
                           prefer([&](size_t column) { return key(column) == "label"; }) ||
                           prefer([&](size_t column) { return is_among(key(column), label_headings); });
    if (!is_headed && merge_one_hot(columns)) return columns.front();
    const bool is_told = is_headed || (columns.size() <= max_label_candidates &&
                                       prefer([&](size_t column) { return has_any_class(column, expected.classes); }));
    if (!is_told && has_header() && !wanted_heading.empty()) return {};
    if (columns.size() > max_label_candidates) fail_between(columns);
    if (!is_told) std::erase_if(columns, [&](size_t column) { return names_splits(column); });
    prefer([&](size_t column) { return !is_unique(column); });
    if (columns.empty()) return {};
    for (const size_t column : columns) {
      if (grouping(column) != grouping(columns.front())) fail_between(columns);
    }
    // They are the same classes, perhaps once by number and once by name.
    prefer([&](size_t column) { return !number_in(cell(*named_rows_.front(), column)); });
    return columns.front();
  }

  [[noreturn]] void fail_between(const Columns& columns) const {
    std::vector<std::string> names;
    for (const size_t column : columns) names.push_back(column_name(column));
    fail<InputError>(
        "'{}': the labels could be in any of {}; each image takes one class, from the column that is "
        "headed `label`",
        table_, some_names(names));
  }

  /// Null for an image that has no label.
  std::vector<const CsvRow*> rows_by_image(size_t column, Paths& missing) const {
    std::vector<const CsvRow*> rows(images_.wanted.size());
    size_t width = has_header() ? header_.cells.size() : SIZE_MAX;
    for (const CsvRow* row : named_rows_) {
      if (!has_header() && width_of(*row) > column) width = std::min(width, row->cells.size());
    }
    for (const CsvRow& row : body_) {
      const std::string& name = cell(row, file_column_);
      const auto [image, rival] = index_.find(name);
      if (image == ImageIndex::none && !name.empty() && width_of(row) > 1)
        missing.push_back(table_.parent_path() / name);
      if (image == ImageIndex::none || image >= std::ssize(rows)) continue;
      if (rival != ImageIndex::none) {
        fail<InputError>("'{}', line {}: '{}' could be '{}' or '{}'; give the file's whole path", table_, row.line,
                         name, images_.wanted[image], images_.wanted[rival]);
      }
      if (width_of(row) > width) {
        fail<InputError>(
            "'{}', line {}: the row has {} cells, and the table has {} columns; put quotes around a label "
            "that holds the delimiter",
            table_, row.line, width_of(row), width);
      }
      if (cell(row, column).find_first_of("\r\n") != std::string::npos)
        fail<InputError>("'{}', line {}: the label runs over several lines; check its quotes", table_, row.line);
      if (is_among(cell(row, column), missing_values)) continue;
      if (const CsvRow* earlier = rows[image];
          earlier != nullptr && class_name(cell(*earlier, column)) != class_name(cell(row, column))) {
        fail<InputError>("'{}': '{}' is '{}' in line {} and '{}' in line {}; give each image one label", table_, name,
                         cell(*earlier, column), earlier->line, cell(row, column), row.line);
      }
      rows[image] = &row;
    }
    return rows;
  }

  void number_classes(const std::vector<const CsvRow*>& rows, size_t column, TableLabels& labels) const {
    std::map<std::string, int64_t> places;
    size_t labelled = 0;
    for (const CsvRow* row : rows) {
      if (row == nullptr) continue;
      places.emplace(class_name(cell(*row, column)), 0);
      ++labelled;
    }
    std::vector<std::string>& classes = labels.list.classes;
    for (const auto& [name, place] : places) classes.push_back(name);
    const bool are_numbers = std::all_of(classes.begin(), classes.end(), number_in);
    const auto is_fraction = [](const std::string& name) { return name.find_first_of(".,") != std::string::npos; };
    const bool are_measurements =
        are_numbers && 2 * classes.size() > labelled && std::any_of(classes.begin(), classes.end(), is_fraction);
    if (are_measurements ||
        (classes.size() == labelled && labelled >= too_many_to_differ && !is_label_heading(labels.column))) {
      fail<InputError>(
          "'{}': {} has {} different values for {} images ({}), so it holds no classes; add a column of "
          "classes, headed `label`",
          table_, column_name(column), classes.size(), labelled, some_names(classes));
    }
    if (are_numbers) {
      std::stable_sort(classes.begin(), classes.end(),
                       [](const std::string& a, const std::string& b) { return number_in(a) < number_in(b); });
    }

    std::map<std::string, std::string> spellings;
    for (int64_t place = 0; place < std::ssize(classes); ++place) {
      const std::string& name = classes[place];
      places[name] = place;
      const auto [first, is_new] = spellings.emplace(lower_case(name), name);
      if (is_new || !labels.warnings.empty()) continue;
      labels.warnings.push_back(text("'{}' and '{}' in '{}' count as two classes; if they are one, spell them alike",
                                     first->second, name, table_));
    }
    const auto joins_two = std::find_if(classes.begin(), classes.end(), [&](const std::string& name) {
      const size_t gap = name.find_first_of(" |;,");
      return gap != std::string::npos && places.contains(name.substr(0, gap)) &&
             places.contains(name.substr(name.find_last_of(" |;,") + 1));
    });
    if (joins_two != classes.end()) {
      labels.warnings.push_back(
          text("'{}' in '{}' counts as one class, as an image has one label", *joins_two, table_));
    }
    for (size_t image = 0; image < rows.size(); ++image) {
      if (rows[image] == nullptr) continue;
      labels.list.files.push_back({images_.wanted[image], places[class_name(cell(*rows[image], column))]});
    }
  }

  bool has_header() const { return !header_.cells.empty(); }

  std::string column_name(size_t column) const {
    return cell(header_, column).empty() ? text("column {}", column + 1) : text("column '{}'", cell(header_, column));
  }

  /// Limits the columns, because each is compared over all rows.
  static constexpr size_t max_label_candidates = 16;

  fs::path table_;
  const TableImages& images_;
  std::vector<CsvRow> rows_;
  ImageIndex index_;
  size_t file_column_ = 0;
  CsvRow header_;
  std::span<const CsvRow> body_;
  std::vector<const CsvRow*> named_rows_;  ///< Those that name an image.
};

}  // namespace

bool may_be_label_table(const fs::path& file) {
  const std::string name = lower_case(file.filename().string());
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  if (has("submission") || has("prediction")) return false;
  if (name.ends_with(".csv") || name.ends_with(".tsv")) return true;
  const bool is_telling = has("label") || has("annotation") || split_name(file.stem().string()).is_standard;
  return name.ends_with(".txt") && is_telling;
}

std::optional<TableLabels> read_label_table(const fs::path& table, const TableImages& images,
                                            const ExpectedLabels& expected) {
  return TableReader(table, images).read(expected);
}

bool is_label_heading(const std::string& heading) { return is_among(heading_key(heading), label_headings); }

}  // namespace tessera::detail
