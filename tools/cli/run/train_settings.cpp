#include "tools/cli/run/train_settings.h"

#include <algorithm>
#include <utility>

#include "core/errors/fail.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/options/config_file.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/run/recorded_settings.h"
#include "tools/cli/run/restarts.h"
#include "tools/cli/workload.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

constexpr double largest_batch = 1e9;

/// batch size = micro-batch size x data ranks x accumulation steps. Giving the last two overrides a recipe's batch
/// size.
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
}

/// The run's config.toml over its checkpoint's settings, so that an edit of the file counts as a changed flag.
Values run_values(const Options& options, const Settings& settings, const EarlierRun& earlier) {
  const std::filesystem::path file = config_path(settings.out);
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return earlier.settings.value_or(Values());
  Values values = read_config(file, options);
  for (const auto& [name, value] : earlier.settings.value_or(Values())) {
    const Option& option = *find_option(options, name);
    if (option.on_resume == Change::refused && !values.contains(option.rival)) values.emplace(name, value);
  }
  return values;
}

void add_beneath(Values& given, const Values& more, const Options& options) {
  const Values above = given;
  for (const auto& [name, value] : more) {
    if (!above.contains(find_option(options, name)->rival)) given.emplace(name, value);
  }
}

bool is_missing_data(const std::string& data) {
  std::error_code ignored;
  return !is_named_dataset(data) && !std::filesystem::exists(data, ignored);
}

/// A resumed run keeps the settings that it may not change, unless the user gives them. The defaults could differ from
/// last time, because they depend on the ranks, the device and the file of `--init`.
std::vector<std::string> keep_run_values(const Options& options, const Values& run, const Values& given,
                                         const Settings& settings) {
  std::vector<std::string> kept;
  for (const Option& option : options) {
    const auto found = run.find(option.name);
    if (found == run.end() || given.contains(option.name) || given.contains(option.rival)) continue;
    if (option.on_resume != Change::refused && option.name != "data") continue;
    const std::optional<std::string> usual = toml_value(option);
    const std::vector<std::string> default_data = settings.data;
    assign(options, {*found});
    // The default stands in for a copy of the data that has gone.
    if (option.name == "data" && !default_data.empty() && std::ranges::any_of(settings.data, is_missing_data)) {
      assign(options, {{"data", {default_data, "--data"}}});
    }
    if (toml_value(option) != usual && option.name != "precision") {
      kept.push_back(text("--{} {}", option.name, toml_value(option).value_or("")));
    }
  }
  return kept;
}

/// Adapts a resumed run's micro-batches to its batch size and its new ranks, unless the flags fix both sizes.
void fit_micro_batches(Settings& settings, const Values& flags, int64_t ranks, int64_t earlier_ranks) {
  std::optional<int64_t>& micro = settings.trainer.micro_batch_size;
  std::optional<int64_t>& parts = settings.accumulation_steps;
  if (flags.contains("accumulation-steps") && !flags.contains("micro-batch-size")) micro.reset();
  if (ranks == earlier_ranks && flags.contains("micro-batch-size")) return;
  if (settings.batch_size % ranks != 0 && !flags.contains("batch-size")) {
    fail<InputError>(
        "--resume: the run in {} has batches of {}, which {} data ranks cannot divide; use a number that can",
        settings.out, settings.batch_size, ranks);
  }
  const int64_t share = settings.batch_size / ranks;
  const auto yields = [&](const char* name) { return !flags.contains(name) || !flags.contains("batch-size"); };
  if (parts && ranks != earlier_ranks && yields("accumulation-steps") && (micro || share % *parts != 0)) {
    if (!micro) micro = std::max<int64_t>(1, settings.batch_size / earlier_ranks / *parts);
    parts.reset();
  }
  if (!micro || parts || share == 0 || !yields("micro-batch-size")) return;
  // The micro-batch never grows, because its size was chosen to fit in memory.
  for (micro = std::min(*micro, share); share % *micro != 0;) --*micro;
}

}  // namespace

TrainSources resolve_train_settings(const Options& options, const Values& flags, Settings& settings) {
  assign(options, flags);
  TrainSources sources{.given = flags};
  const bool names_only_folder = settings.model.empty() && settings.config.empty();
  if (!settings.config.empty()) {
    sources.config_text = config_text_of_job(settings.config);
    add_beneath(sources.given, parse_config(sources.config_text, settings.config, options), options);
  }
  // These are assigned now to learn the folder and the recipe, and again later to override the recipe.
  assign(options, sources.given);
  for (const auto& [name, value] : flags_after_restart(settings)) sources.given[name] = value;
  assign(options, sources.given);
  if (settings.resume && settings.out.empty()) fail<InputError>("--resume: give the run's folder with --out");
  check_out_is_apart(options, settings);
  sources.earlier = find_earlier_run(settings);
  const bool continues = settings.resume && (names_only_folder || sources.earlier.settings);
  const Values run = continues ? run_values(options, settings, sources.earlier) : Values();
  Values given = sources.given;
  if (names_only_folder) add_beneath(given, run, options);
  assign(options, given);
  const Values inherited = inherited_values(settings);
  assign(options, inherited);
  if (settings.model.empty() && run.contains("model")) assign(options, {*run.find("model")});
  if (settings.model.empty()) check_weights_are_safe(settings, sources.earlier);
  require_model("train", settings);
  refuse_foreign_options(options, given, settings);

  Settings before;
  assign(options_of(in_train, before), sources.earlier.settings.value_or(run));
  if (!given.contains("recipe")) settings.recipe = run.contains("recipe") ? before.recipe : model_of(settings).recipe;
  assign(options, recipe_values(settings, given.contains("optimizer")));
  assign(options, inherited);
  assign(options, given);
  // A user who names another recipe wants that recipe's settings, not the run's.
  const bool keeps = !run.empty() && settings.recipe == before.recipe;
  if (keeps) sources.kept = keep_run_values(options, run, given, settings);
  if (!run.empty()) fit_layout(settings, flags, before.layout);
  const int64_t ranks = detail::sample_rank_count(mesh_shape(settings));
  if (keeps && settings.batch_size > 0) fit_micro_batches(settings, flags, ranks, data_ranks(before.layout));
  const Workload& workload = workload_of(settings);
  if (workload.adapts_batch && !keeps && !given.contains("batch-size")) {
    const int64_t each = settings.trainer.micro_batch_size.value_or(settings.accumulation_steps.value_or(1));
    settings.batch_size = round_batch_up(settings.batch_size, ranks * each);
    sources.may_change_batch = !settings.accumulation_steps;
  }
  resolve_batch_sizes(settings, ranks, given.contains("batch-size"));
  for (std::string& data : settings.data) {
    if (std::ranges::count(workload.datasets, canonical(data)) > 0) data = canonical(data);
  }
  check_out_is_apart(options, settings);
  workload.read_model(settings);
  workload.check_settings(settings, run.empty() ? given : flags);
  return sources;
}

}  // namespace tessera::cli
