#include "data/csv.h"

#include <algorithm>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "data/text/numeric_table.h"

namespace tessera::data {

Tensor Table::column(const std::string& name) const {
  if (const auto count = std::count(columns.begin(), columns.end(), name); count != 1) {
    const bool is_skipped = count == 0 && std::find(skipped.begin(), skipped.end(), name) != skipped.end();
    detail::fail("Table::column: {} columns are named '{}'; {}", count, name,
                 is_skipped ? "it was left out, so list it in .columns" : "give a name that `columns` holds once");
  }
  return values.select(1, std::find(columns.begin(), columns.end(), name) - columns.begin());
}

Table read_csv(const std::filesystem::path& path, const CsvOptions& options) {
  detail::NumericTable table = detail::read_numeric_table(path, options);
  return {.values = detail::wrap(detail::cast(table.values, options.dtype)),
          .columns = std::move(table.columns),
          .skipped = std::move(table.skipped)};
}

}  // namespace tessera::data
