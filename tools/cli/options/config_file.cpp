#include "tools/cli/options/config_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "core/errors/fail.h"
#include "tools/cli/options/words.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

constexpr size_t largest_config_bytes = size_t{1} << 20U;

toml::table parse(const std::string& contents, const std::filesystem::path& path) {
  try {
    return toml::parse(contents);
  } catch (const toml::parse_error& error) {
    const size_t line = error.source().begin.line;
    const std::vector<std::string> lines = split(contents, '\n');
    std::string shown = line >= 1 && line <= lines.size() ? lines[line - 1].substr(0, 80) : "";
    if (shown.find("\xC2\xA0") != std::string::npos) {
      fail<InputError>("{}:{}: the line has a no-break space, as pasted text often does; type a plain one", path, line);
    }
    std::erase_if(shown, [](unsigned char letter) { return letter < ' '; });
    fail<InputError>("{}:{}: `{}` is not TOML ({}); lines look like model = \"convnet\" or lr = 0.05, in UTF-8", path,
                     line, shown, error.description());
  }
}

std::string word_of(const toml::node& node, const std::string& origin) {
  if (const auto* value = node.as_string()) return value->get();
  if (const auto* value = node.as_integer()) return std::to_string(value->get());
  if (const auto* value = node.as_floating_point()) return text("{}", value->get());
  if (const auto* value = node.as_boolean()) return value->get() ? "true" : "false";
  fail<InputError>("{}: the value must be a string, a number, true or false", origin);
}

/// A table stands for NAME=X words. Its keys are module paths, whose dots TOML reads as nested tables.
void add_pairs(Value& value, const toml::table& table, const std::string& prefix) {
  for (const auto& [key, node] : table) {
    const std::string name = prefix + std::string(key.str());
    if (const toml::table* inner = node.as_table()) {
      add_pairs(value, *inner, name + ".");
    } else {
      value.words.push_back(name + "=" + word_of(node, value.origin));
    }
  }
}

Value value_of(const Option& option, const toml::node& node, const std::string& origin) {
  Value value{.origin = origin};
  if (const toml::array* items = node.as_array()) {
    for (const toml::node& item : *items) value.words.push_back(word_of(item, origin));
  } else if (const toml::table* pairs = node.as_table(); pairs != nullptr && option.is_list()) {
    add_pairs(value, *pairs, "");
  } else {
    value.words.push_back(word_of(node, origin));
  }
  return value;
}

}  // namespace

std::string read_config_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(largest_config_bytes + 1, '\0');
  file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  if (!file.is_open() || file.bad()) {
    fail<InputError>("--config: cannot read {}: {}", path, std::generic_category().message(errno));
  }
  bytes.resize(static_cast<size_t>(file.gcount()));
  if (bytes.size() > largest_config_bytes) fail<InputError>("--config: {} is over 1 MiB; give a TOML file", path);
  if (bytes.find('\0') != std::string::npos) {
    fail<InputError>("--config: {} is UTF-16 or binary; TOML files must be saved as UTF-8", path);
  }
  // Old Macs end lines with a carriage return alone.
  if (bytes.find('\n') == std::string::npos) std::replace(bytes.begin(), bytes.end(), '\r', '\n');
  return bytes;
}

Values read_config(const std::filesystem::path& path, const Options& options) {
  return parse_config(read_config_text(path), path, options);
}

Values parse_config(const std::string& contents, const std::filesystem::path& path, const Options& options) {
  Values values;
  const toml::table table = parse(contents, path);
  for (const auto& [key, node] : table) {
    const std::string name(key.str());
    const std::string place = text("{}:{}", path, key.source().begin.line);
    const Option* option = find_option(options, name);
    if (node.is_table() && (option == nullptr || !option->is_list())) {
      fail<InputError>("{}: [{}] is a table; keys stand at the top of the file, under no heading", place, name);
    }
    if (option == nullptr) {
      const auto guess = nearest_option(options, name);
      fail<InputError>("{}: unknown key {}; {}", place, name,
                       guess ? "did you mean " + *guess + "?" : "the keys are the flags of `tessera train --help`");
    }
    if (option->name == "config") fail<InputError>("{}: a configuration file cannot name another", place);
    const std::string origin = text("{}: {}", place, name);
    const auto [earlier, is_new] = values.emplace(option->name, value_of(*option, node, origin));
    if (!is_new) fail<InputError>("{} and {} are one key; give it once", earlier->second.origin, origin);
  }
  return values;
}

std::string config_text(const Options& options, const Settings& settings) {
  std::string contents = "# Repeat this run with: tessera train --config config.toml --out DIR\n";
  std::string section;
  for (const Option& option : options) {
    const std::optional<std::string> value = toml_value(option);
    const bool is_about_folder = option.name == "config" || option.name == "out" || option.name == "resume";
    if (!value || !option.applies(settings) || is_about_folder) continue;
    if (option.section != section) contents += "\n# " + option.section + "\n";
    section = option.section;
    contents += option.name + " = " + *value + "\n";
  }
  return contents;
}

}  // namespace tessera::cli
