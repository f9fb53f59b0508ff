#include "data/text/number_cell.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>

#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

constexpr std::string_view digits = "0123456789";
constexpr std::string_view minus_sign = "\xE2\x88\x92";
/// The last three are the no-break space, its narrow form and the typographic apostrophe.
constexpr auto group_separators =
    std::to_array<std::string_view>({",", ".", " ", "'", "\xC2\xA0", "\xE2\x80\xAF", "\xE2\x80\x99"});
constexpr auto missing_words =
    std::to_array<std::string_view>({"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "?"});

size_t leading_digits(std::string_view cell) { return std::min(cell.find_first_not_of(digits), cell.size()); }

/// Takes a number in the form of the C locale.
std::optional<CellNumber> parse_plain(std::string_view cell) {
  const char* begin = cell.data();
  const char* end = begin + cell.size();
  CellNumber number;
  const auto [stop, error] = std::from_chars(begin, end, number.value);
  if (stop != end || error == std::errc::invalid_argument) return {};
  if (error == std::errc::result_out_of_range) {
    const size_t exponent = cell.find_first_of("eE");
    const bool is_tiny = exponent != std::string_view::npos ? cell[exponent + 1] == '-'
                                                            : cell.find('.') < cell.find_first_of(digits.substr(1));
    number.overflows = !is_tiny;
    number.value = std::copysign(is_tiny ? 0 : HUGE_VAL, cell.front() == '-' ? -1 : 1);
    return number;
  }
  int64_t integer = 0;
  if (const auto [last, failure] = std::from_chars(begin, end, integer); last == end && failure == std::errc()) {
    number.integer = integer;
  } else if (std::abs(number.value) < 0x1p53 && number.value == std::trunc(number.value)) {
    number.integer = static_cast<int64_t>(number.value);
  }
  return number;
}

/// Moves the digits before the decimal mark from `cell` to `plain`, without the separators between their thousands.
void take_whole_part(std::string_view& cell, char decimal, std::string& plain) {
  const size_t first_group = leading_digits(cell);
  const bool may_have_groups = first_group >= 1 && first_group <= 3 && cell.front() != '0';
  plain += cell.substr(0, first_group);
  cell.remove_prefix(first_group);
  const auto* separator = std::find_if(group_separators.begin(), group_separators.end(), [&](std::string_view mark) {
    return mark.front() != decimal && cell.starts_with(mark);
  });
  if (!may_have_groups || separator == group_separators.end()) return;
  while (cell.starts_with(*separator) && leading_digits(cell.substr(separator->size())) == 3) {
    plain += cell.substr(separator->size(), 3);
    cell.remove_prefix(separator->size() + 3);
  }
  // Numbers with an exponent have no groups, so 1.234e5 is not 1234e5.
  if (plain.size() > first_group + 1 && cell.find_first_of("eE") != std::string_view::npos) plain += '?';
}

/// Whether the digits of a cell that is not a number form one number, with no word before it.
bool is_formatted_number(std::string_view cell) {
  const size_t first = cell.find_first_of(digits);
  if (first == std::string_view::npos) return false;
  const std::string_view before = cell.substr(0, first);
  const auto is_letter = [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
  };
  if (std::any_of(before.begin(), before.end(), is_letter)) return false;
  const std::string_view core = cell.substr(first, cell.find_last_of(digits) + 1 - first);
  if (parse_number(core, '.') || parse_number(core, ',')) return true;
  // Several numbers that a wrong delimiter has left in one cell count too.
  for (size_t start = 0; start < core.size();) {
    const std::string_view word = core.substr(start, core.find_first_of(" \t;|,", start) - start);
    if (!word.empty() && !parse_number(word, '.') && !parse_number(word, ',')) return false;
    start += word.size() + 1;
  }
  return true;
}

}  // namespace

std::optional<CellNumber> parse_number(std::string_view cell, char decimal) {
  if (cell.empty()) return {};
  if (decimal == '.' || cell.find('.') == std::string_view::npos) {
    if (const std::optional<CellNumber> number = parse_plain(cell)) return number;
  }
  if (cell.size() <= 5) {
    const std::string word = lower_case(cell);
    if (word == "true" || word == "false") return parse_plain(word == "true" ? "1" : "0");
  }

  std::string plain = "0";  // A place for the sign.
  const size_t sign = cell.starts_with(minus_sign) ? minus_sign.size() : cell.find_first_of("+-") == 0 ? 1 : 0;
  if (sign != 0 && cell.front() != '+') plain = "-";
  cell.remove_prefix(sign);
  if (leading_digits(cell.substr(cell.starts_with(decimal) ? 1 : 0)) == 0) return {};
  take_whole_part(cell, decimal, plain);
  if (cell.starts_with(decimal)) {
    plain += '.';
    cell.remove_prefix(1);
  }
  if (cell.find('.') != std::string_view::npos) return {};
  return parse_plain(plain.append(cell));
}

CellKind kind_of_cell(std::string_view cell) {
  if (parse_number(cell, '.') || parse_number(cell, ',')) return CellKind::number;
  if (std::find(missing_words.begin(), missing_words.end(), lower_case(cell)) != missing_words.end()) {
    return CellKind::missing;
  }
  return is_formatted_number(cell) ? CellKind::formatted : CellKind::text;
}

}  // namespace tessera::detail
