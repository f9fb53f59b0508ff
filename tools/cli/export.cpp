#include <iostream>

#include "core/fail.h"
#include "distributed/checkpoint.h"
#include "tools/cli/commands.h"
#include "tools/cli/earlier_run.h"
#include "tools/cli/setup.h"
#include "tools/trainer/forward.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::fail;

fs::path best_checkpoint(const fs::path& folder) {
  std::optional<dist::CheckpointInfo> best;
  for (const dist::CheckpointInfo& checkpoint : dist::list_checkpoints(folder)) {
    if (checkpoint.score && (!best || checkpoint.score > best->score)) best = checkpoint;
  }
  if (!best) fail<InputError>("--best: {} holds no checkpoint that was evaluated; leave the flag out", folder);
  return best->path;
}

}  // namespace

void run_export(const Arguments& arguments) {
  Settings settings;
  assign(options_of(in_export, settings), arguments.flags);
  if (arguments.operands.size() != 1) {
    fail<InputError>("export: found {} folders; give one: a run, or one of its checkpoints", arguments.operands.size());
  }
  if (settings.out.empty()) fail<InputError>("export: --out is required; give the .safetensors file to write");

  fs::path source = arguments.operands.front();
  if (std::error_code ignored; fs::is_directory(checkpoints_path(source), ignored)) source = checkpoints_path(source);
  if (settings.best) source = best_checkpoint(source);
  const dist::CheckpointInfo exported = dist::export_checkpoint(
      source, settings.out, {.dtype = detail::dtype_of(precision_named(settings.save_precision))});
  for (const std::string& reason : exported.skipped) warn(reason);
  std::cout << detail::text("the weights of step {} are in {}\n", exported.step, settings.out);
}

}  // namespace tessera::cli
