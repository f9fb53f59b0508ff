#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../autograd/serialize.h"

namespace tessera::nn {

/// A rule for renaming weights. It applies to tensors whose names equal or start with a dotted path, in which `*`
/// matches any one component. The matched components and the rest of the name carry over to the new name.
struct WeightRule {
  std::vector<std::string> from;    ///< With several paths, their tensors are concatenated along dimension 0 in order.
  std::optional<std::string> to{};  ///< The new path. By default the name is kept, and "" removes the path.
  bool transpose = false;  ///< Transposes matrices, before concatenation. Other tensors, such as biases, are unchanged.
  bool drop = false;
};

/// Converts weights from another program to a model's own names and layout. Each tensor follows the first matching
/// rule, or else keeps its name. Throws InputError if a rule matches nothing, a concatenation lacks a part, or two
/// tensors get the same name.
StateDict convert_weights(const StateDict& weights, const std::vector<WeightRule>& rules);

}  // namespace tessera::nn
