#include "data/text/numeric_table.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/errors/fail.h"
#include "core/io/safetensors_header.h"
#include "data/text/number_cell.h"
#include "data/text/table_layout.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

/// The comma follows the other marks, because it may be the decimal mark.
constexpr const char* usual_delimiters = "\t;|, ";

/// A cell that an error can point at.
struct Witness {
  int64_t line = 0;  ///< 0 if there is no such cell.
  size_t column = 0;
  std::string cell;

  explicit operator bool() const { return line != 0; }
  void keep_first(const CsvRow& row, size_t place) {
    if (line == 0) *this = {row.line, place, row.cells[place]};
  }
};

struct ColumnSurvey {
  bool has_number = false;
  bool has_text = false;
  Witness needs_point;
  Witness needs_comma;
  Witness ambiguous;  ///< Such as 1,234, whose value depends on the decimal mark.
};

/// The magnitude from which a number rounds to infinity.
double overflow_threshold(DType dtype) {
  if (dtype == DType::f64) return HUGE_VAL;
  const int top_exponent = 1 << (dtype_trait<&DTypeTraits::exponent_bits>(dtype) - 1);
  return std::ldexp(1 - std::ldexp(0.5, -dtype_trait<&DTypeTraits::digits>(dtype)), top_exponent);
}

class NumericReader {
 public:
  NumericReader(const std::filesystem::path& path, const data::CsvOptions& options)
      : options_(options),
        file_(path, options.delimiter ? std::string{*options.delimiter} : usual_delimiters, options.skip_lines),
        layout_(find_table_layout(file_, options.header)) {}

  NumericTable read() {
    survey();
    const std::vector<size_t> chosen = options_.columns.empty() ? numeric_columns() : named_columns();
    decimal_ = options_.decimal ? *options_.decimal : decimal_mark(chosen);
    // An empty row would have had a value in an index or a column of dates.
    if (std::any_of(columns_.begin(), columns_.end(), is_text) || is_index(0)) empty_rows_ = 0;

    NumericTable table{.values = is_floating_point(options_.dtype) ? values<double>(chosen) : values<int64_t>(chosen)};
    std::vector<bool> is_chosen(width());
    for (const size_t column : chosen) {
      table.columns.push_back(layout_.names[column]);
      is_chosen[column] = true;
    }
    for (size_t column = 0; column < width(); ++column) {
      if (!is_chosen[column]) table.skipped.push_back(layout_.names[column]);
    }
    return table;
  }

 private:
  size_t width() const { return layout_.names.size(); }

  /// Calls `visit(row, empty_lines)` for each row with a value. `empty_lines` are the rows of empty cells before it,
  /// which is how a row of missing values is written. A blank line is such a row only in a table of one column.
  /// Returns the first comment that also has the form of a row of values.
  template <class Visit>
  Witness for_each_row(const Visit& visit) const {
    CsvParser parser = layout_.body;
    Witness comment;
    std::vector<int64_t> empty_lines;
    while (const std::optional<CsvRow> row = parser.next_row()) {
      if (row->is_empty()) {
        if (row->cells.size() >= width()) empty_lines.push_back(row->line);
      } else if (!is_comment(*row)) {
        visit(*row, empty_lines);
        empty_lines.clear();
      } else if (row->cells.size() == width() && std::ranges::any_of(row->cells, is_number)) {
        comment.keep_first(*row, 0);
      }
    }
    parser.require_whole_rows(file_.label());
    return comment;
  }

  void survey() {
    columns_.resize(width());
    Witness total;
    const Witness comment = for_each_row([&](const CsvRow& row, const std::vector<int64_t>& empty_lines) {
      if (row.cells.size() < width() || filled_width(row) > width()) {
        fail<InputError>(
            "{}, line {}: the row that starts with {} has {} cells, and the table has {} columns; correct or remove "
            "it, or set .delimiter or .skip_lines",
            file_.label(), row.line, shown(row.cells.front()), row.cells.size(), width());
      }
      ++rows_;
      empty_rows_ += std::ssize(empty_lines);
      for (size_t column = 0; column < width(); ++column) survey_cell(row, column);
      total = {};
      const std::string first = lower_case(row.cells.front());
      if (first == "total" || first == "totals" || first == "grand total") total.keep_first(row, 0);
    });
    if (comment && columns_.front().has_text) {
      fail_at(comment, "could start a comment or a row of values; remove the row, or its # if it is data");
    }
    if (total) fail_at(total, "looks like the heading of a row of sums; remove the row, or rename it if it is data");
  }

  void survey_cell(const CsvRow& row, size_t column) {
    const std::string& cell = row.cells[column];
    ColumnSurvey& found = columns_[column];
    const std::optional<CellNumber> with_point = parse_number(cell, '.');
    const bool has_mark = std::any_of(cell.begin(), cell.end(), [](char mark) { return mark == '.' || mark == ','; });
    if (with_point && (!has_mark || (found.needs_point && cell.find(',') == std::string::npos))) {
      found.has_number = true;
      return;
    }
    const bool with_comma = parse_number(cell, ',').has_value();
    if (with_point || with_comma) {
      found.has_number = true;
      (!with_comma ? found.needs_point : !with_point ? found.needs_comma : found.ambiguous).keep_first(row, column);
      if (found.ambiguous.line == row.line && is_usual_point(cell)) found.ambiguous = {};
    } else if (kind_of_cell(cell) == CellKind::text) {
      found.has_text = true;
    }
  }

  /// 1.234 means what it does in C++, unless semicolons show that the file comes from a locale with decimal commas.
  bool is_usual_point(const std::string& cell) const {
    return file_.delimiter() != ';' && cell.find(',') == std::string::npos;
  }

  static bool is_number(const std::string& cell) { return kind_of_cell(cell) == CellKind::number; }
  static bool is_text(const ColumnSurvey& column) { return column.has_text && !column.has_number; }

  /// pandas writes each level of its index with no name, and calls it "Unnamed: 0" if it has been read back as a
  /// column.
  bool is_index(size_t column) const {
    return layout_.has_header && (column < index_levels_ || layout_.names[column].starts_with("Unnamed: 0"));
  }

  std::vector<size_t> numeric_columns() const {
    std::vector<size_t> chosen;
    for (size_t column = 0; column < width(); ++column) {
      const bool is_gap = layout_.names[column].empty() && !columns_[column].has_number;
      if (!is_index(column) && !is_text(columns_[column]) && !is_gap) chosen.push_back(column);
    }
    if (chosen.empty()) {
      fail<InputError>("{} has no column of numbers among its {}, split at {}; set .delimiter if that is wrong",
                       file_.label(), width(), shown({file_.delimiter()}));
    }
    return chosen;
  }

  std::vector<size_t> named_columns() const {
    std::multimap<std::string_view, size_t> places;
    for (size_t column = 0; column < width(); ++column) places.emplace(layout_.names[column], column);
    std::vector<size_t> chosen;
    for (const std::string& name : options_.columns) {
      const size_t count = places.count(name);
      if (count > 1) fail<InputError>("{} has {} columns named {}; rename them", file_.label(), count, shown(name));
      if (count == 0) {
        constexpr size_t most_listed = 12;
        std::string names;
        for (size_t column = 0; column < std::min(width(), most_listed); ++column) {
          names += (column == 0 ? "" : ", ") + shown(layout_.names[column]);
        }
        fail<InputError>("{} has no column {}; it has {}{}", file_.label(), shown(name), names,
                         width() > most_listed ? text(" and {} more", width() - most_listed) : "");
      }
      chosen.push_back(places.find(name)->second);
    }
    return chosen;
  }

  char decimal_mark(const std::vector<size_t>& chosen) const {
    const auto first = [&](Witness ColumnSurvey::* kind) {
      const auto found = std::find_if(chosen.begin(), chosen.end(), [&](size_t at) { return !!(columns_[at].*kind); });
      return found == chosen.end() ? Witness() : columns_[*found].*kind;
    };
    const Witness point = first(&ColumnSurvey::needs_point);
    const Witness comma = first(&ColumnSurvey::needs_comma);
    if (point && comma) {
      fail_at(comma, text("has a decimal comma, but {} in line {} has a decimal point; use one of them throughout",
                          shown(point.cell), point.line));
    }
    if (const Witness open = first(&ColumnSurvey::ambiguous); open && !point && !comma) {
      fail_at(open, "could have a decimal mark or a separator of thousands; set .decimal to '.' or ','");
    }
    return comma ? ',' : '.';
  }

  template <class T>
  Array values(const std::vector<size_t>& chosen) const {
    const Array array = Array::empty({rows_ + empty_rows_, std::ssize(chosen)}, dtype_of<T>(), Device::cpu());
    T* next = array.data<T>();
    for_each_row([&](const CsvRow& row, const std::vector<int64_t>& empty_lines) {
      if (empty_rows_ > 0 && !empty_lines.empty()) {
        if (!options_.missing) {
          fail<InputError>("{}, line {}: the row is empty; remove it, or set .missing if it holds missing values",
                           file_.label(), empty_lines.front());
        }
        next = std::fill_n(next, empty_lines.size() * chosen.size(), static_cast<T>(*options_.missing));
      }
      for (const size_t column : chosen) *next++ = value_of<T>(row, column);
    });
    return array;
  }

  template <class T>
  T value_of(const CsvRow& row, size_t column) const {
    const std::string& cell = row.cells[column];
    const auto refuse = [&](const std::string& why) { fail_at({row.line, column, cell}, why); };
    const std::optional<CellNumber> number = parse_number(cell, decimal_);
    if (!number) {
      const CellKind kind = kind_of_cell(cell);
      if (kind == CellKind::missing && options_.missing) return static_cast<T>(*options_.missing);
      if (kind == CellKind::missing) refuse("is a missing value; set .missing to what it stands for, such as NAN or 0");
      if (kind == CellKind::number) refuse(text("is not a number with the decimal mark '{}'", decimal_));
      refuse("is not a plain number; correct it, choose the other columns with .columns, or set .delimiter");
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (number->overflows || (std::isfinite(number->value) && std::abs(number->value) >= too_large_)) {
        refuse(text("is too large for {}", options_.dtype));
      }
      return number->value;
    } else {
      if (!number->integer || !holds_integer(options_.dtype, *number->integer)) {
        refuse(text("is not a whole number that {} can hold; set another .dtype", options_.dtype));
      }
      return *number->integer;
    }
  }

  [[noreturn]] void fail_at(const Witness& where, const std::string& problem) const {
    fail<InputError>("{}, line {}, column {}: {} {}", file_.label(), where.line, shown(layout_.names[where.column]),
                     shown(where.cell), problem);
  }

  const data::CsvOptions& options_;
  CsvFile file_;
  TableLayout layout_;
  size_t index_levels_ = std::ranges::find_if_not(layout_.names, &std::string::empty) - layout_.names.begin();
  double too_large_ = is_floating_point(options_.dtype) ? overflow_threshold(options_.dtype) : 0;
  std::vector<ColumnSurvey> columns_;
  int64_t rows_ = 0;
  int64_t empty_rows_ = 0;
  char decimal_ = '.';
};

}  // namespace

NumericTable read_numeric_table(const std::filesystem::path& path, const data::CsvOptions& options) {
  if (options.decimal && options.decimal != '.' && options.decimal != ',') {
    fail("read_csv: .decimal is {}; it must be '.' or ','", shown({*options.decimal}));
  }
  if (options.delimiter && std::string_view("\"\r\n").find(*options.delimiter) != std::string_view::npos) {
    fail("read_csv: .delimiter is {}; it cannot be a quote or a line end", shown({*options.delimiter}));
  }
  if (options.skip_lines < 0) fail("read_csv: .skip_lines is {}; it must be 0 or more", options.skip_lines);
  if (const double fill = options.missing.value_or(0); !is_floating_point(options.dtype)) {
    if (!(std::abs(fill) < 0x1p63 && fill == std::trunc(fill) &&
          holds_integer(options.dtype, static_cast<int64_t>(fill)))) {
      fail("read_csv: .missing is {}, which {} cannot hold", fill, options.dtype);
    }
  }
  return NumericReader(path, options).read();
}

}  // namespace tessera::detail
