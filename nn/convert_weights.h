#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../autograd/serialize.h"

namespace tessera::nn {

/// Applies to the tensors whose names are, or start with, a dotted path. A part that is `*` matches any one part. It
/// and the rest of the name carry over to the new name.
struct WeightRule {
  std::vector<std::string> from;    ///< The tensors of several paths are joined along dimension 0, in this order.
  std::optional<std::string> to{};  ///< Unset: the name stays. Empty: it loses the path.
  bool transpose = false;  ///< Of matrices, before any joining. Other tensors, such as biases, stay as they are.
  bool drop = false;
};

/// Turns weights that another program saved into a model's own. A tensor follows the first rule that fits it, or else
/// keeps its name. Throws InputError if a rule fits nothing, a join lacks a part, or two tensors get one name.
StateDict convert_weights(const StateDict& weights, const std::vector<WeightRule>& rules);

}  // namespace tessera::nn
