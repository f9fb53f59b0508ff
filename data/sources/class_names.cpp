#include "data/sources/class_names.h"

#include <fmt/ranges.h>

#include <unordered_map>

#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

std::string loose_spelling(const std::string& name) {
  std::string key = lower_case(as_utf8(name));
  std::erase_if(key, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return key;
}

/// A spelling that several names share maps to `no_class`.
std::unordered_map<std::string, int64_t> places_by(const std::vector<std::string>& names, const auto& spelling) {
  std::unordered_map<std::string, int64_t> places;
  for (int64_t place = 0; place < std::ssize(names); ++place) {
    const auto [entry, is_new] = places.emplace(spelling(names[place]), place);
    if (!is_new) entry->second = no_class;
  }
  return places;
}

}  // namespace

std::vector<int64_t> match_classes(const std::vector<std::string>& names, const std::vector<std::string>& known) {
  std::vector<int64_t> places(names.size(), no_class);
  const auto match_by = [&](const auto& spelling) {
    const auto known_places = places_by(known, spelling);
    for (const auto& [key, index] : places_by(names, spelling)) {
      const auto found = known_places.find(key);
      if (index != no_class && found != known_places.end()) places[index] = found->second;
    }
  };
  match_by([](const std::string& name) { return name; });
  match_by(loose_spelling);
  return places;
}

std::string some_names(const std::vector<std::string>& names) {
  constexpr size_t most = 5;
  constexpr size_t longest = 60;
  std::vector<std::string> shown =
      names.size() <= most ? names : std::vector<std::string>{names[0], names[1], names[2], "...", names.back()};
  for (std::string& name : shown) name = name.substr(0, longest);
  return fmt::to_string(fmt::join(shown, ", "));
}

}  // namespace tessera::detail
