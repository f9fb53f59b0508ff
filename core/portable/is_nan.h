#pragma once

#include "core/portable/host_device.h"

namespace tessera::detail {

/// Unlike `std::isnan`, this also takes integers and, lane by lane, compiler vector types.
template <class T>
TESSERA_HOST_DEVICE auto is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

}  // namespace tessera::detail
