#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace tessera::detail {

constexpr int64_t max_csv_bytes = int64_t{1} << 28;

struct CsvRow {
  int64_t line = 0;                ///< Where it starts, from 1.
  std::vector<std::string> cells;  ///< Without quotes and surrounding spaces.
};

/// The rows of a table in RFC 4180's form, except those with only empty cells. Lines end in LF, CRLF or CR, and a
/// UTF-8 byte-order mark is dropped. The delimiter is the tab, semicolon, comma or bar that divides the first rows most
/// evenly, or else the space; Excel's `sep=;` line overrides that. Throws InputError, naming the line.
std::vector<CsvRow> read_csv(const std::filesystem::path& path);

}  // namespace tessera::detail
