#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/array/array.h"

namespace tessera::detail {

/// Throws if `result` has a NaN, or an infinity that none of `sources` had.
void check_for_anomaly(const std::function<std::string()>& producer, const Array& result,
                       const std::vector<Array>& sources);
/// The same for a forward operation of the module that is running.
void check_forward(std::string_view name, const Array& result, const std::vector<Array>& sources);

}  // namespace tessera::detail
