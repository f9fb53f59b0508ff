#pragma once

#include <cstdint>
#include <functional>

#include "core/portable/update.h"

namespace tessera::detail::cpu {

/// Updates `count` elements of a parameter from `begin` on, given their gradients. An element's result does not depend
/// on how the ranges are cut.
using RangeUpdate = std::function<void(const void* gradient, int64_t begin, int64_t count)>;

/// For op::SgdRule or op::AdamRule, once the parameter's step count has been advanced.
template <class Attributes>
RangeUpdate range_update(const Attributes& attributes, double lr, const UpdatedParameter& parameter);

}  // namespace tessera::detail::cpu
