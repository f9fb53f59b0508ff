#pragma once

#include "core/ops/elementwise_table.h"
#include "core/portable/math.h"

namespace tessera::detail {

/// `Elementwise<fn>::apply(a, b, c, d)` evaluates a row of the table; operands past its count are ignored.
template <Fn Function>
struct Elementwise;

#define TESSERA_FUNCTOR(name, operands, domain, expression)                                                     \
  template <>                                                                                                   \
  struct Elementwise<Fn::name> {                                                                                \
    template <class T>                                                                                          \
    TESSERA_HOST_DEVICE static T apply(T a, [[maybe_unused]] T b, [[maybe_unused]] T c, [[maybe_unused]] T d) { \
      return static_cast<T>(expression);                                                                        \
    }                                                                                                           \
  };
TESSERA_ELEMENTWISE_FUNCTIONS(TESSERA_FUNCTOR)
#undef TESSERA_FUNCTOR

}  // namespace tessera::detail
