// The input is a table. Its length chooses the options.
#include <cmath>

#include "core/errors/fail.h"
#include "data/text/numeric_table.h"
#include "tests/fuzz/support.h"

using namespace tessera;

namespace {

data::CsvOptions options_for(size_t size) {
  data::CsvOptions options{.dtype = size % 5 == 0 ? DType::i32 : DType::f64, .skip_lines = size % 7 == 0 ? 2 : 0};
  if (size % 2 == 0) options.missing = 0;
  if (size % 3 == 0) options.header = size % 9 == 0;
  if (size % 11 == 0) options.decimal = ',';
  if (size % 13 == 0) options.columns = {"b", "a"};
  return options;
}

void require_round_trip(const detail::Array& values, const std::filesystem::path& path) {
  std::string contents;
  for (int64_t index = 0; index < values.numel(); ++index) {
    contents += detail::text("{:#}{}", values.data<double>()[index], (index + 1) % values.size(1) == 0 ? '\n' : ',');
  }
  fuzz::replace_file(path, contents);
  const detail::Array again = detail::read_numeric_table(path, {.dtype = DType::f64, .header = false}).values;
  fuzz::require(again.shape() == values.shape(), "a clean copy has the same shape");
  for (int64_t index = 0; index < values.numel(); ++index) {
    const double value = values.data<double>()[index];
    fuzz::require(again.data<double>()[index] == value || std::isnan(value), "a clean copy has the same values");
  }
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::filesystem::path path = fuzz::scratch_folder() / "input.csv";
  fuzz::replace_file(path, {reinterpret_cast<const char*>(data), size});
  detail::NumericTable table;
  try {
    table = detail::read_numeric_table(path, options_for(size));
  } catch (const InputError&) {
    return 0;
  }
  fuzz::require(table.values.size(1) == std::ssize(table.columns), "each column has a name");
  fuzz::require(table.values.numel() <= static_cast<int64_t>(size) + 1, "each value takes a byte of the file");
  if (table.values.dtype() == DType::f64 && table.values.numel() > 0) require_round_trip(table.values, path);
  return 0;
}
