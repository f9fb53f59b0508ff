#pragma once

#include <filesystem>

#include "distributed/checkpoint.h"

namespace tessera::detail {

/// `export_checkpoint` for the checkpoint of a folder that has the best score. Throws InputError if that one is known
/// to be damaged. `skipped` has any reason to doubt that the one exported is the run's best.
dist::CheckpointInfo export_best_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& file,
                                            const dist::ExportOptions& options);

}  // namespace tessera::detail
