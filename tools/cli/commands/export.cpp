#include "distributed/checkpoint/export.h"

#include <iostream>

#include "core/errors/fail.h"
#include "distributed/checkpoint/folder.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/trainer/forward.h"

namespace tessera::cli {

namespace fs = std::filesystem;
using detail::fail;

void run_export(const Arguments& arguments) {
  Settings settings;
  assign(options_of(in_export, settings), arguments.flags);
  if (arguments.operands.size() != 1) {
    fail<InputError>("export: found {} folders; give one: a run, or one of its checkpoints", arguments.operands.size());
  }
  if (settings.out.empty()) fail<InputError>("export: --out is required; give the .safetensors file to write");

  fs::path source = arguments.operands.front();
  std::error_code ignored;
  if (fs::is_directory(checkpoints_path(source), ignored)) {
    source = checkpoints_path(source);
  } else if (fs::exists(model_path(source), ignored) && !fs::exists(source / detail::manifest_name, ignored) &&
             detail::published_steps(source).empty()) {
    fail<InputError>("export: {} has no checkpoints; its weights are already a plain file, so copy {}", source,
                     model_path(source));
  } else if (fs::is_regular_file(source, ignored)) {
    fail<InputError>("export: {} is a file; give a run's folder, or that of one of its checkpoints", source);
  }
  const dist::ExportOptions options{.dtype = detail::dtype_of(precision_named(settings.save_precision))};
  const dist::CheckpointInfo exported = settings.best ? detail::export_best_checkpoint(source, settings.out, options)
                                                      : dist::export_checkpoint(source, settings.out, options);
  for (const std::string& reason : exported.skipped) warn(reason);
  std::cout << detail::text("the weights of step {} are in {}\n", exported.step, settings.out);
}

}  // namespace tessera::cli
