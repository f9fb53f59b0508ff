#pragma once

#include <functional>

#include "tools/trainer/trainer.h"

namespace tessera::detail {

/// What became of the weights when `fit` returned or threw. All ranks agree on it.
enum class Ending : uint8_t {
  broken,      ///< A step was cut short on some ranks, or in its update. No collective call may follow.
  diverged,    ///< The loss or the weights are not finite.
  whole,       ///< They are those of `step()`, and no checkpoint of it was asked for.
  saved,       ///< The same, in a checkpoint.
  unwritable,  ///< The same, and their checkpoint could not be written.
};

/// What the `tessera` program needs to end a run, beyond a Trainer's public functions.
struct TrainerAccess {
  /// A checkpoint that cannot be written then calls `report` on every rank, and the run continues.
  static void survive_failed_checkpoints(train::Trainer& trainer, std::function<void(const Error&)> report);
  static Ending ending(const train::Trainer& trainer);
  /// Gives weights that are `whole` their checkpoint. A collective.
  static void save(train::Trainer& trainer);
};

}  // namespace tessera::detail
