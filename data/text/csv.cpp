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
/// On a tie the first wins, as text holds commas more often than it holds the others.
constexpr std::string_view delimiters = "\t;,|";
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

class Parser {
 public:
  Parser(std::string_view contents, char delimiter) : rest_(contents), delimiter_(delimiter) {}

  /// Unset at the end, and at a quote that is not closed.
  std::optional<CsvRow> next_row() {
    while (!rest_.empty()) {
      CsvRow row{.line = line_, .cells = {cell()}};
      while (take(delimiter_)) row.cells.push_back(cell());
      if (open_quote_line_ != 0) break;
      take('\r');
      take('\n');
      ++line_;
      if (std::any_of(row.cells.begin(), row.cells.end(), [](const auto& cell) { return !cell.empty(); })) return row;
    }
    return {};
  }

  /// 0 if there is none.
  int64_t open_quote_line() const { return open_quote_line_; }

 private:
  bool take(char letter) {
    if (!rest_.starts_with(letter)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string_view take_until(std::string_view stops) {
    const std::string_view taken = rest_.substr(0, rest_.find_first_of(stops));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string cell() {
    while (take(' ')) {
    }
    std::string value;
    // A doubled quote closes one run of quoted text and opens the next.
    for (bool is_first = true; take('"'); is_first = false) {
      if (!is_first) value += '"';
      value += take_until("\"");
      if (!take('"')) open_quote_line_ = line_;
    }
    line_ += std::count(value.begin(), value.end(), '\n');
    value += take_until(std::string{delimiter_, '\r', '\n'});
    return trimmed(value);
  }

  std::string_view rest_;
  char delimiter_;
  int64_t line_ = 1;
  int64_t open_quote_line_ = 0;
};

char delimiter_of(std::string_view contents) {
  char best = ' ';
  int most = 0;
  for (const char delimiter : delimiters) {
    Parser parser(contents, delimiter);
    std::map<size_t, int> rows_of_width;
    for (int count = 0; count < sampled_rows; ++count) {
      const std::optional<CsvRow> row = parser.next_row();
      if (!row) break;
      if (row->cells.size() < 2 || ++rows_of_width[row->cells.size()] <= most) continue;
      most = rows_of_width[row->cells.size()];
      best = delimiter;
    }
  }
  return best;
}

}  // namespace

std::vector<CsvRow> read_csv(const std::filesystem::path& path) {
  const InputFile file = open_file(path);
  if (file.bytes > max_csv_bytes) {
    fail<InputError>("{} has {} bytes, and a table may have {}; remove the columns that are not needed", file.label,
                     file.bytes, max_csv_bytes);
  }
  const std::string bytes = read_start(file, file.bytes);
  if (bytes.find('\0') != std::string::npos)
    fail<InputError>("{} is UTF-16 text or a binary file; save it as \"CSV UTF-8\"", file.label);
  if (const FileKind kind = file_kind(std::string_view(bytes).substr(0, file_kind_bytes));
      kind == FileKind::lfs_pointer || kind == FileKind::html) {
    fail<InputError>("{} is {}", file.label, describe(kind, ""));
  }

  std::string_view contents = bytes;
  if (contents.starts_with(byte_order_mark)) contents.remove_prefix(byte_order_mark.size());
  const bool names_delimiter = contents.starts_with("sep=") && contents.find_first_of("\r\n") == 5;
  Parser parser(contents.substr(names_delimiter ? 5 : 0), names_delimiter ? contents[4] : delimiter_of(contents));
  std::vector<CsvRow> rows;
  while (std::optional<CsvRow> row = parser.next_row()) rows.push_back(std::move(*row));
  if (parser.open_quote_line() != 0) {
    fail<InputError>("{}, line {}: a quote is never closed; close it, and double any quote inside the cell", file.label,
                     parser.open_quote_line());
  }
  return rows;
}

}  // namespace tessera::detail
