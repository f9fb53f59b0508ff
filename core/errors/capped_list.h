#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace tessera::detail {

/// "a, b, c and 17 more", for an error message. The items may come from a file, so each is cut short and loses its
/// control characters.
inline std::string capped_list(const std::vector<std::string>& items) {
  constexpr size_t max_items = 10;
  constexpr size_t max_item_bytes = 300;
  const size_t count = std::min(items.size(), max_items);
  std::string list;
  for (size_t index = 0; index < count; ++index) {
    if (index > 0) list += ", ";
    list += items[index].substr(0, max_item_bytes);
    if (items[index].size() > max_item_bytes) list += "...";
  }
  std::ranges::replace_if(list, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, '?');
  return count == items.size() ? list : list + " and " + std::to_string(items.size() - count) + " more";
}

}  // namespace tessera::detail
