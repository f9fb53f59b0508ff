#include "data/text/csv.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>

#include "core/errors/fail.h"
#include "core/io/file_kind.h"
#include "data/codecs/input_file.h"

namespace tessera::detail {
namespace {

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
constexpr std::string_view no_break_space = "\xC2\xA0";
constexpr int sampled_rows = 100;

std::string trimmed(std::string_view cell) {
  for (size_t before = 0; before != cell.size();) {
    before = cell.size();
    for (const std::string_view blank : {std::string_view(" "), std::string_view("\t"), no_break_space}) {
      if (cell.starts_with(blank)) cell.remove_prefix(blank.size());
      if (cell.ends_with(blank)) cell.remove_suffix(blank.size());
    }
  }
  return std::string(cell);
}

/// The largest share of the first rows that the delimiter divides into equally many cells. A row counts half if that
/// leaves a quote inside a cell, as a wrong delimiter does.
double evenness(std::string_view contents, char delimiter) {
  CsvParser parser(contents, delimiter);
  std::map<size_t, double> rows_of_width;
  double most = 0;
  int count = 0;
  while (count < sampled_rows) {
    const int64_t stray_quotes = parser.stray_quotes();
    const std::optional<CsvRow> row = parser.next_row();
    if (!row) break;
    if (row->is_empty()) continue;
    ++count;
    if (row->cells.size() < 2) continue;
    double& rows = rows_of_width[row->cells.size()];
    rows += parser.stray_quotes() == stray_quotes ? 1 : 0.5;
    most = std::max(most, rows);
  }
  // Such a row is then refused for its width, and not misread as one cell.
  if (parser.has_met_wide_row()) return 1;
  return most / std::max(count, 1);
}

char delimiter_of(std::string_view contents, std::string_view delimiters) {
  char best = ' ';
  double most = 0;
  for (const char delimiter : delimiters) {
    // Spaces also occur inside cells, so they must do twice as well.
    const double share = evenness(contents, delimiter) / (delimiter == ' ' ? 2 : 1);
    if (share <= most) continue;
    most = share;
    best = delimiter;
  }
  return best;
}

}  // namespace

bool CsvRow::is_empty() const {
  return std::all_of(cells.begin(), cells.end(), [](const std::string& cell) { return cell.empty(); });
}

std::optional<CsvRow> CsvParser::next_row() {
  if (rest_.empty()) return {};
  CsvRow row{.line = line_, .cells = {cell()}};
  while (take(delimiter_)) {
    if (row.cells.size() == max_csv_columns) {
      has_met_wide_row_ = true;
      rest_ = {};
      return {};
    }
    row.cells.push_back(cell());
  }
  if (open_quote_line_ != 0) return {};
  // Python's csv module ends lines with CR CR LF on Windows, unless it is told not to.
  if (rest_.starts_with("\r\r\n")) take('\r');
  take('\r');
  take('\n');
  ++line_;
  return row;
}

void CsvParser::require_whole_rows(const std::string& label) const {
  if (has_met_wide_row_) {
    fail<InputError>("{}, line {}: the row has more than the {} cells that a table may have; save the values as .npy",
                     label, line_, max_csv_columns);
  }
  if (open_quote_line_ == 0) return;
  fail<InputError>("{}, line {}: a quote is never closed; close it, and double any quote inside the cell", label,
                   open_quote_line_);
}

bool CsvParser::take(char letter) {
  if (!rest_.starts_with(letter)) return false;
  rest_.remove_prefix(1);
  return true;
}

template <class Predicate>
std::string_view CsvParser::take_until(const Predicate& stops) {
  const std::string_view taken = rest_.substr(0, std::find_if(rest_.begin(), rest_.end(), stops) - rest_.begin());
  rest_.remove_prefix(taken.size());
  return taken;
}

std::string CsvParser::cell() {
  while (take(' ')) {
  }
  std::string value;
  // A doubled quote closes one run of quoted text and opens the next.
  for (bool is_first = true; take('"'); is_first = false) {
    if (!is_first) value += '"';
    value += take_until([](char letter) { return letter == '"'; });
    if (!take('"')) open_quote_line_ = line_;
  }
  line_ += std::count(value.begin(), value.end(), '\n');
  const std::string_view unquoted =
      take_until([this](char letter) { return letter == delimiter_ || letter == '\r' || letter == '\n'; });
  stray_quotes_ += std::count(unquoted.begin(), unquoted.end(), '"');
  return trimmed(value.append(unquoted));
}

CsvFile::CsvFile(const std::filesystem::path& path, std::string_view delimiters, int64_t skip_lines) {
  const InputFile file = open_file(path);
  label_ = file.label;
  if (file.bytes > max_csv_bytes) {
    fail<InputError>("{} has {} bytes, and a table may have {}; remove the columns that are not needed", label_,
                     file.bytes, max_csv_bytes);
  }
  bytes_ = read_start(file, file.bytes);
  const FileKind kind = file_kind(std::string_view(bytes_).substr(0, file_kind_bytes));
  if (kind == FileKind::lfs_pointer || kind == FileKind::html || kind == FileKind::gzip) {
    fail<InputError>("{} is {}", label_, describe(kind, ""));
  }
  if (bytes_.find('\0') != std::string::npos)
    fail<InputError>("{} is UTF-16 text or a binary file; save it as \"CSV UTF-8\"", label_);

  if (bytes_.starts_with(byte_order_mark)) start_ = byte_order_mark.size();
  for (; first_line_ <= skip_lines && start_ < bytes_.size(); ++first_line_) {
    const size_t end = std::min(bytes_.find_first_of("\r\n", start_), bytes_.size() - 1);
    start_ = end + (bytes_.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  const std::string_view contents = std::string_view(bytes_).substr(start_);
  if (contents.starts_with("sep=") && contents.find_first_of("\r\n") == 5) {
    start_ += 5;
    if (delimiters.size() > 1) delimiters = contents.substr(4, 1);
  }
  delimiter_ = delimiters.size() == 1 ? delimiters.front() : delimiter_of(contents, delimiters);
}

std::vector<CsvRow> read_csv_rows(const std::filesystem::path& path) {
  // Text holds commas more often than tabs or semicolons, and bars may join several labels.
  const CsvFile file(path, "\t;,|");
  CsvParser parser = file.parser();
  std::vector<CsvRow> rows;
  while (std::optional<CsvRow> row = parser.next_row()) {
    if (!row->is_empty()) rows.push_back(std::move(*row));
  }
  parser.require_whole_rows(file.label());
  return rows;
}

}  // namespace tessera::detail
