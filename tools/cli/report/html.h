#pragma once

#include <string>
#include <vector>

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

}  // namespace tessera::cli
