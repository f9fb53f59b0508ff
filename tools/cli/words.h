#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reading what people type.
namespace tessera::cli {

/// In lower case, with "-" for "_" and without surrounding spaces.
std::string canonical(std::string_view word);

/// With "?" for each control character, so that a name cannot command a terminal or break a line.
std::string printable_text(std::string text);

std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& words, std::string_view separator);

/// A finite number such as "0.001", "+1e-3" or "2^15", in any locale.
std::optional<double> parse_number(std::string_view word);

/// The candidate that `word` is most likely a slip for, if any.
std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates);

/// The choice that `word` spells. Otherwise throws an InputError that starts with `origin` and lists the choices.
std::string choose(const std::string& word, const std::vector<std::string>& choices, const std::string& origin);

}  // namespace tessera::cli
