#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tools/cli/options/settings.h"

namespace tessera::cli {

/// Bits for the commands that take an option.
inline constexpr unsigned in_train = 1;
inline constexpr unsigned in_eval = 2;
inline constexpr unsigned in_bench = 4;
inline constexpr unsigned in_info = 8;
inline constexpr unsigned in_plan = 16;
inline constexpr unsigned in_export = 32;
inline constexpr unsigned in_predict = 64;
inline constexpr unsigned in_report = 128;
inline constexpr unsigned in_doctor = 256;

/// The finite numbers that an option takes.
struct Range {
  double low = 0;
  double high = std::numeric_limits<double>::infinity();
  bool excludes_low = false;
  bool excludes_high = false;
};

/// When an option has an effect.
struct Condition {
  bool (*holds)(const Settings&) = nullptr;
  const char* needs = "";
};

/// One setting: a flag, a key of the configuration file and a line of the help.
struct Option {
  using Field = std::variant<bool*, int64_t*, std::optional<int64_t>*, double*, std::optional<double>*, std::string*,
                             std::vector<std::string>*>;

  std::string name;
  Field field;
  /// What the help shows as the value. "a|b" lists the only choices, and DIR, FILE and PATH take a leading "~/".
  std::string value_name;
  std::string help;
  Range range{};
  unsigned commands = in_train;
  Condition condition{};
  /// An option that says the same thing another way. One source may give only one, and overrides both.
  std::string rival{};
  std::string section{};

  bool is_switch() const { return std::holds_alternative<bool*>(field); }
  bool is_list() const { return std::holds_alternative<std::vector<std::string>*>(field); }
  bool applies(const Settings& settings) const { return condition.holds == nullptr || condition.holds(settings); }
};

using Options = std::vector<Option>;

/// A command's options, bound to the fields of `settings`.
Options options_of(unsigned command, Settings& settings);

/// An option's value as the user wrote it.
struct Value {
  std::vector<std::string> words;
  std::string origin;  ///< For messages: "--lr", or "run.toml:3: lr".
};

/// Values from one source, by option name.
using Values = std::map<std::string, Value>;

/// Stores the values in their fields. Throws InputError for one that its option does not take.
void assign(const Options& options, const Values& values);

/// The field as a TOML value; nothing if it is unset.
std::optional<std::string> toml_value(const Option& option);

/// Null if there is none. Letter case does not matter, and "_" is "-".
const Option* find_option(const Options& options, const std::string& name);

/// The option that a mistyped name is nearest to, if any is near.
std::optional<std::string> nearest_option(const Options& options, const std::string& name);

}  // namespace tessera::cli
