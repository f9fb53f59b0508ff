#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/array/array.h"
#include "data/csv.h"

namespace tessera::detail {

struct NumericTable {
  Array values;  ///< f64 or, for an integer dtype, i64. Every value fits the dtype that was asked for.
  std::vector<std::string> columns;
  std::vector<std::string> skipped;
};

/// Reads the text twice, first to find what each column holds and then for the values, so no cells are kept.
NumericTable read_numeric_table(const std::filesystem::path& path, const data::CsvOptions& options);

}  // namespace tessera::detail
