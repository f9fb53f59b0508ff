#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/text/csv.h"

namespace tessera::detail {

/// Where a table of numbers starts in its file, and what its columns are called.
struct TableLayout {
  std::vector<std::string> names;  ///< One for each column. They are the positions if there is no header.
  bool has_header = false;
  CsvParser body;  ///< At the first row of values.
};

/// Passes over titles and comments, and finds the header from the first rows. Throws InputError if they are ambiguous.
TableLayout find_table_layout(const CsvFile& file, std::optional<bool> header);

/// Whether the row starts with a # and a space, as NumPy's headers and footers do.
bool is_comment(const CsvRow& row);
/// The number of cells up to the last one that is not empty.
size_t filled_width(const CsvRow& row);

}  // namespace tessera::detail
