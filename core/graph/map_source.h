#pragma once

#include <cstdint>
#include <string>
#include "core/ops/map.h"

namespace tessera::detail::graphs {

/// CUDA C++ for one launch of an op::FusedMap, with its sizes, strides and constants written in.
struct MapSource {
  /// Defines `fused_map`, whose parameters are the addresses of the outputs and then of the inputs. Launches with equal
  /// text differ only in those.
  std::string text;
  int64_t threads;  ///< In blocks of any size.
};

MapSource map_source(const op::FusedMap& fused);

/// What every such source needs before it: core/portable/math.h and the conversions. That in turn needs the integer
/// types, the functions of <cmath> in `std`, TESSERA_HOST_DEVICE, `widen_f16` and `narrow_f16`.
const std::string& map_library();

}  // namespace tessera::detail::graphs
