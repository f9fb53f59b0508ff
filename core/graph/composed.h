#pragma once

#include <optional>

#include "core/dispatch/backend.h"

namespace tessera::detail::graphs {

template <class Attributes>
inline constexpr bool has_composed_form = false;
#define TESSERA_MARK(Name) \
  template <>              \
  inline constexpr bool has_composed_form<op::Name> = true;
TESSERA_COMPOSABLE_OPS(TESSERA_MARK)
#undef TESSERA_MARK

template <class Attributes>
concept Composable = has_composed_form<Attributes>;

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
