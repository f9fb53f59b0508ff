#include "distributed/checkpoint/export.h"

#include <iostream>

#include "core/fail.h"
#include "tools/cli/commands.h"
#include "tools/cli/earlier_run.h"
#include "tools/cli/setup.h"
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
  if (std::error_code ignored; fs::is_directory(checkpoints_path(source), ignored)) source = checkpoints_path(source);
  const dist::ExportOptions options{.dtype = detail::dtype_of(precision_named(settings.save_precision))};
  const dist::CheckpointInfo exported = settings.best ? detail::export_best_checkpoint(source, settings.out, options)
                                                      : dist::export_checkpoint(source, settings.out, options);
  for (const std::string& reason : exported.skipped) warn(reason);
  std::cout << detail::text("the weights of step {} are in {}\n", exported.step, settings.out);
}

}  // namespace tessera::cli
