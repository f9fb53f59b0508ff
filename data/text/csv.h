#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Splits a table in RFC 4180's form into cells, for label files and for tables of numbers.
namespace tessera::detail {

constexpr int64_t max_csv_bytes = int64_t{1} << 28;
constexpr size_t max_csv_columns = size_t{1} << 20U;

struct CsvRow {
  int64_t line = 0;                ///< Where it starts, from 1.
  std::vector<std::string> cells;  ///< Without quotes and surrounding spaces. There is at least one.

  bool is_empty() const;
};

/// A position in a table's text, which must outlive it. Lines end in LF, CRLF or CR.
class CsvParser {
 public:
  CsvParser(std::string_view contents, char delimiter, int64_t line = 1)
      : rest_(contents), delimiter_(delimiter), line_(line) {}

  /// Unset at the end, at a quote that is not closed, and at a row with too many cells.
  std::optional<CsvRow> next_row();
  /// Throws InputError if the rows ended before the text did.
  void require_whole_rows(const std::string& label) const;
  bool has_met_wide_row() const { return has_met_wide_row_; }
  /// The quotes so far that did not start a cell, and were kept as text.
  int64_t stray_quotes() const { return stray_quotes_; }

 private:
  bool take(char letter);
  template <class Predicate>
  std::string_view take_until(const Predicate& stops);
  std::string cell();

  std::string_view rest_;
  char delimiter_;
  int64_t line_;
  int64_t open_quote_line_ = 0;
  int64_t stray_quotes_ = 0;
  bool has_met_wide_row_ = false;
};

/// A table's text, without a UTF-8 byte-order mark.
class CsvFile {
 public:
  /// Of several `delimiters`, the first that divides the first rows most evenly is used, or else the space; Excel's
  /// `sep=;` line overrides that. Throws InputError for a file that is too large or is not text.
  CsvFile(const std::filesystem::path& path, std::string_view delimiters, int64_t skip_lines = 0);

  const std::string& label() const { return label_; }
  char delimiter() const { return delimiter_; }
  CsvParser parser() const { return {std::string_view(bytes_).substr(start_), delimiter_, first_line_}; }

 private:
  std::string label_;
  std::string bytes_;
  size_t start_ = 0;
  int64_t first_line_ = 1;
  char delimiter_ = ',';
};

/// All rows except the empty ones, split at tabs, semicolons, commas, bars or spaces. Throws InputError, naming the
/// line.
std::vector<CsvRow> read_csv_rows(const std::filesystem::path& path);

}  // namespace tessera::detail
