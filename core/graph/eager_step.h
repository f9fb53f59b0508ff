#pragma once

#include <string_view>

namespace tessera::detail::graphs {

/// For work whose shapes depend on the data, and which users cannot avoid. The step that is being recorded runs eagerly
/// from here on and in its later calls, so nothing in it is refused, and `problem` is noted as a fallback. Outside a
/// recording this does nothing.
void run_step_eagerly(std::string_view problem, std::string_view reason);

}  // namespace tessera::detail::graphs
