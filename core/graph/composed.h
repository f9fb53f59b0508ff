#pragma once

#include <optional>

#include "core/backend.h"

namespace tessera::detail::graphs {

#define TESSERA_IS_SAME(Name) std::is_same_v<Attributes, op::Name> ||
template <class Attributes>
concept Composable = TESSERA_COMPOSABLE_OPS(TESSERA_IS_SAME) false;
#undef TESSERA_IS_SAME

/// Runs one of TESSERA_COMPOSABLE_OPS as the operations that it stands for. This is what defines it.
void run_composed(Backend& backend, const Launch& work);

/// For an activation that an op::NormTail allows: the function of the gradient and the activation's input.
constexpr std::optional<Fn> slope_of(Fn activation) {
  switch (activation) {
    case Fn::relu:
      return Fn::relu_grad;
    case Fn::gelu:
      return Fn::gelu_grad;
    case Fn::gelu_tanh:
      return Fn::gelu_tanh_grad;
    case Fn::silu:
      return Fn::silu_grad;
    default:
      return std::nullopt;
  }
}

}  // namespace tessera::detail::graphs
