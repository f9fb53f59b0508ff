#pragma once

#include "tools/trainer/trainer.h"

// Measures each rank's memory and traffic.
namespace tessera::detail {

/// The memory now held by weights, masters, gradients and optimizer state.
int64_t state_bytes(const nn::ModuleBase& model, const optim::Optimizer& optimizer);

/// What this rank has sent so far, in all its groups.
int64_t sent_bytes(const dist::ProcessGroup& group);

/// Gathers every rank's usage, in rank order. This is a collective.
std::vector<train::RankUsage> gather_usage(const train::RankUsage& own, const dist::ProcessGroup& group);

}  // namespace tessera::detail
