#pragma once

#include <functional>

#include "data/sampler.h"
#include "distributed/parallel.h"
#include "nn/module.h"
#include "tools/cli/options/option.h"

// How a command's work is laid out over ranks.
namespace tessera::cli {

/// Returns the size of each axis, from the flags and any launcher. Throws InputError if they do not multiply out.
dist::MeshOptions mesh_shape(const Settings& settings);

/// Returns how many ranks split the batch in a saved layout, regardless of how this process was launched.
int64_t data_ranks(const LayoutSettings& layout);

/// Whether each pipeline stage runs several chunks of the model, as many as --pp-chunks says.
bool interleaves_chunks(const LayoutSettings& layout);

/// Warns if --recompute takes away what the pipeline's schedule is for.
void warn_about_schedule(const Settings& settings);

/// For a resumed run, whose layout was `before`: drops the parts of it that do not suit the flags or the launcher.
void fit_layout(Settings& settings, const Values& flags, const LayoutSettings& before);

/// This rank's part of each global batch.
data::Shard shard_of(const dist::Mesh& mesh);

/// False where a launcher has started this process as a later rank.
bool is_first_process();

dist::ParallelOptions parallel_options(const Settings& settings);

/// Parallelizes a model that is on the meta device, so that a layout that cannot work is refused before anything is
/// downloaded, started or written.
void rehearse_layout(nn::Module& model, const Settings& settings);

/// Runs `work` on each rank, with its seed and threads set. `device` is what `start_device` chose.
void on_each_rank(const Settings& settings, Device device, const std::function<void(const dist::Mesh&, Device)>& work);

}  // namespace tessera::cli
