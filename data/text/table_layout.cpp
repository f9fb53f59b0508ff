#include "data/text/table_layout.h"

#include <algorithm>
#include <map>
#include <span>

#include "core/errors/fail.h"
#include "core/io/safetensors_header.h"
#include "data/text/number_cell.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

constexpr size_t layout_rows = 200;

struct PlacedRow {
  CsvRow row;
  CsvParser before;
  CsvParser after;
};
using PlacedRows = std::span<const PlacedRow>;

std::vector<PlacedRow> first_rows(const CsvFile& file) {
  std::vector<PlacedRow> rows;
  CsvParser parser = file.parser();
  while (rows.size() < layout_rows) {
    const CsvParser before = parser;
    std::optional<CsvRow> row = parser.next_row();
    if (!row) break;
    if (!row->is_empty()) rows.push_back({std::move(*row), before, parser});
  }
  parser.require_whole_rows(file.label());
  return rows;
}

bool has_cell(const CsvRow& row, CellKind kind) {
  return std::any_of(row.cells.begin(), row.cells.end(), [&](const auto& cell) { return kind_of_cell(cell) == kind; });
}

bool has_values(const CsvRow& row) { return !is_comment(row) && has_cell(row, CellKind::number); }

/// The commonest width among the rows that hold numbers, or else that of the last row.
size_t usual_width(PlacedRows rows) {
  std::map<size_t, int> counts;
  size_t usual = filled_width(rows.back().row);
  int most = 0;
  for (const PlacedRow& each : rows) {
    const size_t width = filled_width(each.row);
    if (!has_values(each.row)) continue;
    const int count = ++counts[width];
    if (count < most || (count == most && width < usual)) continue;
    most = count;
    usual = width;
  }
  return usual;
}

/// Whether the row's numbers count up from 0, as pandas numbers its columns, or from a year.
bool counts_columns(const CsvRow& row) {
  std::vector<int64_t> numbers;
  for (const std::string& cell : row.cells) {
    const std::optional<CellNumber> number = parse_number(cell, '.');
    if (!number) continue;
    if (!number->integer || std::to_string(*number->integer) != cell) return false;
    if (!numbers.empty() && (*number->integer <= numbers.back() || *number->integer - 1 != numbers.back()))
      return false;
    numbers.push_back(*number->integer);
  }
  if (numbers.empty()) return false;
  if (numbers.front() != 0) return numbers.size() > 1 && numbers.front() >= 1800 && numbers.front() <= 2200;
  const size_t width = filled_width(row);
  return numbers.size() + 1 >= width && row.cells[width - 1] == std::to_string(numbers.back());
}

bool has_text_above_numbers(const CsvRow& row, PlacedRows below) {
  for (const PlacedRow& each : below) {
    for (size_t column = 0; column < std::min(row.cells.size(), each.row.cells.size()); ++column) {
      if (kind_of_cell(each.row.cells[column]) != CellKind::number) continue;
      const CellKind kind = kind_of_cell(row.cells[column]);
      if (kind == CellKind::text || kind == CellKind::formatted) return true;
    }
  }
  return false;
}

bool is_header(const CsvFile& file, PlacedRows rows) {
  const CsvRow& row = rows.front().row;
  const bool has_names = has_text_above_numbers(row, rows.subspan(1));
  if (!has_values(row)) return has_names || rows.size() == 1 || is_comment(row);
  const bool counts = counts_columns(row);
  // pandas leaves the corner above its index empty, and the columns' names may be any numbers.
  const bool has_corner = row.cells.front().empty();
  if (counts && (has_names || has_corner)) return true;
  if (!counts && !has_names && !has_corner) return false;
  const char* sign = counts ? "consecutive numbers" : has_names ? "text above numbers" : "an empty first cell";
  fail<InputError>(
      "{}, line {}: the row that starts with {} could be a header, as it has {}, or could hold values; set .header to "
      "true or false",
      file.label(), row.line, shown(row.cells.front()), sign);
}

/// NumPy writes a header as a comment.
std::vector<std::string> names_in(const CsvFile& file, const CsvRow& row, size_t width) {
  std::vector<std::string> names(row.cells.begin(), row.cells.begin() + filled_width(row));
  if (names.front().starts_with("# ")) names.front().erase(0, 2);
  if (names.front() == "#" && names.size() > width) names.erase(names.begin());
  if (file.delimiter() == ' ' && width == 1) {
    for (size_t word = 1; word < names.size(); ++word) names.front() += " " + names[word];
    names.resize(1);
  }
  for (std::string& name : names) name = as_utf8(name);
  return names;
}

/// Whether a row that is followed by `next` stands above the table.
bool is_title(const CsvFile& file, const CsvRow& row, const CsvRow& next, size_t width) {
  if (is_comment(row)) return !has_values(next) || names_in(file, row, width).size() != width;
  const CellKind first = kind_of_cell(row.cells.front());
  if (first != CellKind::text) return false;
  const size_t own = filled_width(row);
  if (!has_values(next)) {
    const bool next_has_text = has_cell(next, CellKind::text);
    // A title that the space has split into words may be wider than the table.
    return next_has_text && (own < width || width == 1 || (file.delimiter() == ' ' && own != width));
  }
  // A header that lacks one name is not a title: see `find_table_layout`.
  return own + 1 < width && !has_values(row);
}

}  // namespace

bool is_comment(const CsvRow& row) { return row.cells.front().starts_with("# ") || row.cells.front() == "#"; }

size_t filled_width(const CsvRow& row) {
  size_t width = row.cells.size();
  while (width > 0 && row.cells[width - 1].empty()) --width;
  return width;
}

TableLayout find_table_layout(const CsvFile& file, std::optional<bool> header) {
  const std::vector<PlacedRow> all = first_rows(file);
  if (all.empty()) fail<InputError>("{} has no rows", file.label());
  const size_t width = usual_width(all);
  PlacedRows rows = all;
  while (rows.size() > 1 && is_title(file, rows[0].row, rows[1].row, width)) rows = rows.subspan(1);

  const PlacedRow& first = rows.front();
  if (header ? *header : is_header(file, rows)) {
    std::vector<std::string> names = names_in(file, first.row, width);
    if (names.size() < width) {
      fail<InputError>(
          "{}, line {}: the header has {} names, and the rows have {} cells; name every column, or set .skip_lines if "
          "it is a title, or set .delimiter to ';' if the commas are decimal marks",
          file.label(), first.row.line, names.size(), width);
    }
    return {.names = std::move(names), .has_header = true, .body = first.after};
  }
  size_t widest = width;
  for (const PlacedRow& each : rows) {
    // The last column may be mostly empty.
    if (each.row.cells.size() == first.row.cells.size()) widest = std::max(widest, filled_width(each.row));
  }
  TableLayout layout{.body = first.before};
  for (size_t column = 0; column < widest; ++column) layout.names.push_back(std::to_string(column));
  return layout;
}

}  // namespace tessera::detail
