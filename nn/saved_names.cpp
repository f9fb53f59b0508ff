#include "nn/saved_names.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

namespace tessera::detail {
namespace {

/// The first part of `name` with its dot, or all of it.
std::string_view first_part(std::string_view name) { return name.substr(0, std::min(name.find('.'), name.size()) + 1); }

bool is_wrapper(std::string_view part) {
  return part == "module." || part == "_orig_mod." || part == "_checkpoint_wrapped_module." ||
         part == "_fsdp_wrapped_module.";
}

/// Whether dropping some of the parts of `saved` gives `own`.
bool has_parts_of(std::string_view saved, std::string_view own) {
  for (; !saved.empty(); saved.remove_prefix(first_part(saved).size())) {
    if (first_part(saved) == first_part(own)) own.remove_prefix(first_part(own).size());
  }
  return own.empty();
}

/// The length of the wrappers around the whole model: of those that all saved names start with, as many as leave the
/// most of the model's own names. This tells a wrapper from a child that is itself named `module`.
size_t outer_wrappers(const std::unordered_set<std::string_view>& own, const std::set<std::string>& saved) {
  constexpr int max_depth = 8;
  size_t length = 0;
  size_t best_length = 0;
  std::ptrdiff_t best_count = 0;
  for (int depth = 0; depth <= max_depth && !saved.empty(); ++depth) {
    const auto count =
        std::ranges::count_if(saved, [&](std::string_view name) { return own.contains(name.substr(length)); });
    if (count > best_count) {
      best_count = count;
      best_length = length;
    }
    // The names are sorted, so all share what the first and the last share.
    const std::string_view part = first_part(std::string_view(*saved.begin()).substr(length));
    if (!is_wrapper(part) || !std::string_view(*saved.rbegin()).substr(length).starts_with(part)) break;
    length += part.size();
  }
  return best_length;
}

}  // namespace

std::string without_wrappers(const std::string& name) {
  std::string plain;
  for (std::string_view rest = name; !rest.empty(); rest.remove_prefix(first_part(rest).size())) {
    if (!is_wrapper(first_part(rest))) plain += first_part(rest);
  }
  return plain;
}

StateDict without_wrappers(const StateDict& weights) {
  std::unordered_map<std::string, int> counts;
  for (const auto& entry : weights) ++counts[without_wrappers(entry.first)];
  StateDict plain;
  for (const auto& [name, tensor] : weights) {
    const std::string shorter = without_wrappers(name);
    plain[counts[shorter] == 1 ? shorter : name] = tensor;
  }
  return plain;
}

std::unordered_map<std::string, std::string> pair_names(const std::vector<std::string>& own,
                                                        const std::set<std::string>& saved) {
  const std::unordered_set<std::string_view> own_names(own.begin(), own.end());
  const size_t outer = outer_wrappers(own_names, saved);
  std::unordered_map<std::string, std::string> pairs;

  // The names that are left over on each side, by what they are without wrappers.
  struct Candidates {
    std::vector<std::string> own;
    std::vector<std::string> saved;
  };
  std::unordered_map<std::string, Candidates> unpaired;
  for (const std::string& name : saved) {
    if (const std::string inner = name.substr(outer); own_names.contains(inner)) {
      pairs[inner] = name;
    } else {
      unpaired[without_wrappers(name)].saved.push_back(name);
    }
  }
  for (const std::string& name : own) {
    if (!pairs.contains(name)) unpaired[without_wrappers(name)].own.push_back(name);
  }
  for (const auto& [plain, names] : unpaired) {
    if (names.own.size() == 1 && names.saved.size() == 1 && has_parts_of(names.saved[0], names.own[0])) {
      pairs[names.own[0]] = names.saved[0];
    }
  }
  return pairs;
}

}  // namespace tessera::detail
