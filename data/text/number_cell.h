#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// Numbers as programs and spreadsheets write them in a table's cells.
namespace tessera::detail {

struct CellNumber {
  double value = 0;                ///< Infinite if the number is too large for a double.
  std::optional<int64_t> integer;  ///< The exact value, if it is a whole number that fits.
  bool overflows = false;
};

/// `decimal` is '.' or ','. The other, a space or an apostrophe may separate thousands. True and False are 1 and 0.
std::optional<CellNumber> parse_number(std::string_view cell, char decimal);

enum class CellKind : uint8_t {
  missing,    ///< Empty, or a word such as NA.
  number,     ///< With either decimal mark.
  formatted,  ///< A number with a unit or another decoration, such as $5 or 12%.
  text,       ///< Anything else, dates and times included.
};

CellKind kind_of_cell(std::string_view cell);

}  // namespace tessera::detail
