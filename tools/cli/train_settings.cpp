#include "tools/cli/train_settings.h"

#include <utility>

#include "core/fail.h"
#include "tools/cli/config_file.h"
#include "tools/cli/loaders.h"
#include "tools/cli/recipes.h"
#include "tools/cli/setup.h"
#include "tools/cli/words.h"

namespace tessera::cli {
namespace {

using detail::fail;

/// The batch size is the micro-batch size times the accumulation steps, so any two give the third.
void resolve_batch_sizes(Settings& settings, bool batch_size_given) {
  std::optional<int64_t>& micro = settings.trainer.micro_batch_size;
  if (const std::optional<int64_t> parts = std::exchange(settings.accumulation_steps, {})) {
    if (micro && !batch_size_given) settings.batch_size = *micro * *parts;
    if (micro && *micro * *parts != settings.batch_size) {
      fail<InputError>("--batch-size: {} is not --micro-batch-size {} times --accumulation-steps {}; give only two",
                       settings.batch_size, *micro, *parts);
    }
    if (settings.batch_size % *parts != 0) {
      fail<InputError>("--accumulation-steps: {} does not divide --batch-size {}", *parts, settings.batch_size);
    }
    micro = settings.batch_size / *parts;
  }
  if (micro && settings.batch_size % *micro != 0) {
    fail<InputError>("--micro-batch-size: {} does not divide --batch-size {}", *micro, settings.batch_size);
  }
}

}  // namespace

Values resolve_train_settings(const Options& options, const Values& flags, Settings& settings) {
  assign(options, flags);
  Values given = flags;
  if (!settings.config.empty()) {
    for (const auto& [name, value] : read_config(settings.config, options)) {
      if (!flags.contains(find_option(options, name)->rival)) given.emplace(name, value);
    }
  }
  // Once to learn which recipe, and again to override it.
  assign(options, given);
  require_model("train", settings);
  assign(options,
         recipe_values(settings.recipe, settings.model, given.contains("optimizer") ? settings.optimizer : ""));
  assign(options, given);
  resolve_batch_sizes(settings, given.contains("batch-size"));
  if (is_named_dataset(settings.data)) settings.data = canonical(settings.data);
  return given;
}

}  // namespace tessera::cli
