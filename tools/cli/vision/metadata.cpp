#include "tools/cli/vision/metadata.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "core/errors/fail.h"
#include "data/codecs/input_file.h"
#include "data/sources/class_names.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/recorded_settings.h"
#include "tools/cli/vision/weights.h"

namespace tessera::cli {
namespace {

using detail::text;

constexpr int64_t largest_names_file = 1 << 24;

SavedClasses published_classes(const std::filesystem::path& config, int64_t count) {
  if (std::error_code ignored; !is_regular_file(config, ignored)) return {};
  const auto parsed = nlohmann::json::parse(read_names_file(config), nullptr, false);
  if (parsed.is_discarded()) return {.warning = printable_text(text("{} is not JSON, so it names no classes", config))};
  if (!parsed.contains("id2label") || parsed["id2label"].is_null()) return {};
  SavedClasses saved;
  for (int64_t index = 0; index < count; ++index) {
    const nlohmann::json::json_pointer place(text("/id2label/{}", index));
    if (!parsed.contains(place) || parsed[place].is_structured() || std::ssize(parsed["id2label"]) != count) {
      return {.warning = printable_text(
                  text("id2label in {} does not name the classes 0 to {}, so it is not used", config, count - 1))};
    }
    saved.names.push_back(parsed[place].is_string() ? parsed[place].get<std::string>() : parsed[place].dump());
  }
  return saved;
}

std::string ascii_part(std::string name) {
  std::erase_if(name, [](unsigned char byte) { return byte >= 0x80; });
  return name;
}

}  // namespace

SavedClasses saved_classes(const Settings& settings, const std::string& weights) {
  const std::string file = weights_file(weights);
  const std::vector<std::string> recorded = recorded_classes(load_safetensors_metadata(file), file);
  if (!recorded.empty()) return {.names = recorded, .is_recorded = true};
  const std::optional<int64_t> count = saved_class_count(settings, weights);
  return count ? published_classes(std::filesystem::path(file).replace_filename("config.json"), *count)
               : SavedClasses();
}

std::vector<std::string> with_lost_letters(std::vector<std::string> saved, const std::vector<std::string>& names) {
  std::map<std::string, std::vector<size_t>> places;
  for (size_t place = 0; place < names.size(); ++place) {
    if (const std::string rest = ascii_part(names[place]); rest != names[place]) places[rest].push_back(place);
  }
  for (size_t index = 0; index < saved.size(); ++index) {
    if (saved[index].find("\xEF\xBF\xBD") == std::string::npos) continue;
    const std::vector<size_t>& fitting = places[ascii_part(saved[index])];
    if (saved.size() == names.size() && std::binary_search(fitting.begin(), fitting.end(), index)) {
      saved[index] = names[index];
    } else if (fitting.size() == 1) {
      saved[index] = names[fitting.front()];
    }
  }
  return saved;
}

std::vector<int64_t> initial_head_rows(const Settings& settings, bool speaks) {
  const SavedClasses saved = saved_classes(settings, settings.init);
  if (speaks && !saved.warning.empty()) warn(saved.warning);
  const std::vector<std::string> known = with_lost_letters(saved.names, settings.classes);
  if (known.size() != settings.classes.size() || known == settings.classes) return {};

  std::vector<int64_t> rows = detail::match_classes(settings.classes, known);
  std::vector<bool> is_taken(known.size());
  for (const int64_t row : rows) {
    if (row != detail::no_class) is_taken[row] = true;
  }
  std::vector<std::string> pairs;
  int64_t spare = 0;
  for (size_t label = 0; label < rows.size(); ++label) {
    if (rows[label] != detail::no_class) continue;
    while (is_taken[spare]) ++spare;
    rows[label] = spare++;
    pairs.push_back(text("{} as {}", settings.classes[label], known[rows[label]]));
  }
  if (speaks && !pairs.empty()) {
    warn(printable_text(text("--init has no class named as {} of the data's, so those are matched by order: {}",
                             pairs.size(), detail::some_names(pairs))));
  }
  if (std::is_sorted(rows.begin(), rows.end())) return {};
  if (speaks) std::cout << "--init has its classes in another order, so its head is reordered by name\n";
  return rows;
}

std::string read_names_file(const std::filesystem::path& path) {
  const detail::InputFile file = detail::open_file(path);
  if (file.bytes > largest_names_file)
    detail::fail<InputError>("{} has {} bytes; it may have {}", file.label, file.bytes, largest_names_file);
  return detail::read_start(file, file.bytes);
}

}  // namespace tessera::cli
