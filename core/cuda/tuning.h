#pragma once

#include <functional>
#include <string>

#include "core/cuda/plan_cache.h"
#include "core/launch.h"

// core/tuner.h, for this backend. All of it is for the current device.
namespace tessera::detail::cuda {

/// The fastest of `count` ways to do the job that `key` describes. `run` returns false for one that cannot do it.
size_t fastest_kernel(const Launch& work, const std::string& libraries, const PlanKey& key, size_t count,
                      const std::function<bool(size_t candidate)>& run);

using Way = std::function<bool(const Launch&)>;
/// Whether tuning is on and finds `other` faster than `usual` for launches like this one. They are timed on outputs of
/// their own, which must be dense. `settings` holds the operation's attributes.
bool is_faster(const Way& other, const Way& usual, const Launch& work, PlanKey settings);

}  // namespace tessera::detail::cuda
