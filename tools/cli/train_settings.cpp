#include "tools/cli/train_settings.h"

#include <utility>

#include "core/fail.h"
#include "tools/cli/config_file.h"
#include "tools/cli/earlier_run.h"
#include "tools/cli/image_sets.h"
#include "tools/cli/layout.h"
#include "tools/cli/recipes.h"
#include "tools/cli/recorded_settings.h"
#include "tools/cli/setup.h"
#include "tools/cli/weights.h"
#include "tools/cli/words.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

constexpr double largest_batch = 1e9;

/// batch size = micro-batch size x data ranks x accumulation steps. A recipe's batch size yields to the other two.
void resolve_batch_sizes(Settings& settings, int64_t ranks, bool batch_size_given) {
  int64_t& batch = settings.batch_size;
  std::optional<int64_t>& micro = settings.trainer.micro_batch_size;
  const std::optional<int64_t> parts = std::exchange(settings.accumulation_steps, {});
  const std::string times_ranks = ranks == 1 ? "" : text(" times {} data ranks", ranks);

  if (batch == 0 || (micro && parts)) {
    const int64_t each = micro.value_or(default_micro_batch_size);
    const std::string product =
        text("--micro-batch-size {}{} times --accumulation-steps {}", each, times_ranks, parts.value_or(1));
    const double size = static_cast<double>(each * ranks) * static_cast<double>(parts.value_or(1));
    if (size > largest_batch) fail<InputError>("{} is over the largest batch, {}", product, largest_batch);
    if (batch_size_given && static_cast<double>(batch) != size) {
      fail<InputError>("--batch-size: {} is not {}; give only two", batch, product);
    }
    batch = static_cast<int64_t>(size);
  }
  if (batch % ranks != 0) {
    fail<InputError>("--batch-size: {} cannot be divided among {} data ranks; use a multiple, such as {}", batch, ranks,
                     (batch / ranks + 1) * ranks);
  }
  if (parts && batch % (ranks * *parts) != 0) {
    fail<InputError>("--accumulation-steps: {}{} does not divide --batch-size {}", *parts, times_ranks, batch);
  }
  if (parts) micro = batch / ranks / *parts;
  if (micro && batch % (ranks * *micro) != 0) {
    fail<InputError>("--micro-batch-size: {}{} does not divide --batch-size {}", *micro, times_ranks, batch);
  }
  if (settings.mixes() && batch % 2 != 0) {
    fail<InputError>("--batch-size: {} is odd, and --mixup and --cutmix pair the images; use an even one", batch);
  }
}

}  // namespace

Values resolve_train_settings(const Options& options, const Values& flags, Settings& settings) {
  assign(options, flags);
  Values given = flags;
  const bool names_only_folder =
      settings.resume && settings.model.empty() && settings.config.empty() && !settings.out.empty();
  if (std::error_code ignored; names_only_folder && std::filesystem::exists(config_path(settings.out), ignored)) {
    settings.config = config_path(settings.out).string();
  }
  if (!settings.config.empty()) {
    for (const auto& [name, value] : read_config(settings.config, options)) {
      if (!flags.contains(find_option(options, name)->rival)) given.emplace(name, value);
    }
  }
  // Once to learn which recipe, and again to override it.
  assign(options, given);
  const Values inherited = inherited_values(settings);
  assign(options, inherited);
  require_model("train", settings);
  if (!given.contains("recipe")) settings.recipe = default_recipe(settings.model);
  if (settings.resume && settings.out.empty()) fail<InputError>("--resume: give the run's folder with --out");
  assign(options,
         recipe_values(settings.recipe, settings.model, given.contains("optimizer") ? settings.optimizer : ""));
  assign(options, inherited);
  assign(options, given);
  if (settings.layout.pp > 1 && !given.contains("tta")) settings.tta = "none";
  resolve_batch_sizes(settings, mesh_shape(settings).data, given.contains("batch-size"));
  if (is_named_dataset(settings.data)) settings.data = canonical(settings.data);
  return given;
}

}  // namespace tessera::cli
