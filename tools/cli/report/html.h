#pragma once

#include <string>
#include <vector>

#include "tools/cli/options/option.h"

// The parts of `tessera report`'s page. They take plain text, and return HTML.
namespace tessera::cli {

/// Safe between tags and inside quoted attributes.
std::string escaped(const std::string& text);

struct Curve {
  std::string name;
  size_t colour = 0;
  bool is_marked = false;  ///< Dashed, with a dot at each point.
  std::vector<double> steps{};
  std::vector<double> values{};  ///< Finite.
};

/// An SVG figure with its legend; empty if no curve has a point.
std::string chart(const std::string& title, const std::vector<Curve>& curves);

/// Scores a run's final weights, for a confusion matrix and pictures of the worst mistakes. `flags` are the report's.
/// Throws InputError if the run's settings, weights or data cannot be read.
std::string mistakes(const std::filesystem::path& run, const Values& flags);

}  // namespace tessera::cli
