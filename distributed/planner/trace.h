#pragma once

#include "distributed/planner/cost_model.h"

namespace tessera::detail {

/// Completes a rough cost with memory and traffic from running the layout's heaviest stages on the meta device.
dist::LayoutEstimate trace_layout(const dist::TrainingJob& job, const dist::Layout& layout, const RoughCost& rough,
                                  Profile& profile);

}  // namespace tessera::detail
