#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "../autograd/tensor.h"

namespace tessera::data {

/// What is unset is found from the file. If the file does not settle it, the error names the option to set.
struct CsvOptions {
  /// The columns to read, in this order. By default, all are read except pandas's index and those of text or dates.
  std::vector<std::string> columns{};
  DType dtype = DType::f32;
  /// The value of an empty or `NA` cell, such as `NAN` or 0. By default, such a cell is an error.
  std::optional<double> missing{};
  std::optional<bool> header{};  ///< Whether the first row names the columns.
  std::optional<char> delimiter{};
  std::optional<char> decimal{};  ///< '.' or ','. The other may separate thousands.
  int64_t skip_lines = 0;         ///< Lines to ignore at the start of the file.
};

struct Table {
  Tensor values;                     ///< [rows, columns], on the CPU.
  std::vector<std::string> columns;  ///< Without a header, these are the positions in the file: "0", "1" and so on.
  std::vector<std::string> skipped;  ///< The file's other columns.

  /// Returns a view of one column, with the shape [rows].
  Tensor column(const std::string& name) const;
};

/// Reads the numbers of a CSV or TSV file of up to 256 MiB. Throws InputError, naming the line and the column, for a
/// file that is malformed or ambiguous.
Table read_csv(const std::filesystem::path& path, const CsvOptions& options = {});

}  // namespace tessera::data
