#include "tools/cli/run/recorded_settings.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/errors/fail.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/config_file.h"
#include "tools/cli/vision/options.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/vision/weights.h"
#include "tools/cli/vision/image_sets.h"
#include "tools/cli/vision/models.h"
#include "tools/cli/vision/published_settings.h"
#include "tools/cli/vision/metadata.h"
#include "tools/trainer/json_object.h"

namespace tessera::cli {
namespace {

constexpr std::array recorded_options = {"model",     "precision",       "half-weights", "depth",    "width",
                                         "heads",     "patch-size",      "gelu",         "norm-eps", "normalize",
                                         "eval-crop", "eval-batch-size", "image-size",   "tta"};
constexpr const char* classes_key = "tessera.classes";
constexpr const char* data_key = "tessera.data";
constexpr const char* holdout_key = "tessera.holdout";
constexpr const char* checksum_key = "tessera.data-checksum";

std::string metadata_key(const std::string& option) { return "tessera." + option; }

Values recorded_values(const Metadata& metadata, const std::string& file) {
  Values values;
  for (const char* name : recorded_options) {
    if (const auto found = metadata.find(metadata_key(name)); found != metadata.end()) {
      values[name] = {{found->second}, file + ": " + found->first};
    }
  }
  return values;
}

std::optional<TrainingData> configured_data(const std::filesystem::path& run) {
  std::error_code ignored;
  if (!exists(config_path(run), ignored) || !exists(run / "metrics.jsonl", ignored)) return {};
  Settings trained;
  const Options options = options_of(in_train, trained);
  assign(options, read_config(config_path(run), options));
  return TrainingData{trained.data, trained.holdout.value_or(usual_holdout)};
}

}  // namespace

std::vector<std::string> recorded_classes(const Metadata& metadata, const std::string& file) {
  if (!metadata.contains(classes_key)) return {};
  try {
    return nlohmann::json::parse(metadata.at(classes_key)).get<std::vector<std::string>>();
  } catch (const nlohmann::json::exception&) {
    detail::fail<InputError>("{}: {} is not a JSON list of names", file, classes_key);
  }
}

std::optional<TrainingData> training_data(const std::string& weights) {
  const std::filesystem::path file = weights_file(weights);
  Metadata metadata = load_safetensors_metadata(file);
  if (!metadata.contains(classes_key)) return {};
  if (!metadata.contains(data_key)) return configured_data(file.parent_path());
  TrainingData recorded{path_from_text(metadata[data_key]), parse_number(metadata[holdout_key]).value_or(usual_holdout),
                        metadata[checksum_key]};
  if (!(recorded.holdout > 0 && recorded.holdout < 1))
    detail::fail<InputError>("{}: {} is {}; it must be between 0 and 1", file, holdout_key, recorded.holdout);
  if (std::error_code ignored; is_named_dataset(recorded.data) || std::filesystem::exists(recorded.data, ignored))
    return recorded;
  const std::optional<TrainingData> configured = configured_data(file.parent_path());
  if (configured && !is_named_dataset(configured->data)) recorded.data = configured->data;
  return recorded;
}

Metadata weights_metadata(Settings settings) {
  Metadata metadata = {{"format", "pt"}};
  const Options options = options_of(in_eval, settings);
  for (const char* name : recorded_options) {
    const Option& option = *find_option(options, name);
    std::string value = toml_value(option).value_or("");
    std::erase(value, '"');
    if (option.applies(settings) && !value.empty()) metadata[metadata_key(name)] = value;
  }
  std::vector<std::string> quoted(settings.classes.size());
  std::transform(settings.classes.begin(), settings.classes.end(), quoted.begin(), detail::json_string);
  metadata[classes_key] = "[" + join(quoted, ", ") + "]";
  metadata[data_key] = settings.data;
  if (is_named_dataset(settings.data)) return metadata;
  metadata[data_key] =
      path_as_text(std::filesystem::weakly_canonical(std::filesystem::absolute(settings.data)).string());
  if (settings.data_checksum.empty()) return metadata;
  metadata[holdout_key] = detail::text("{}", settings.holdout.value_or(usual_holdout));
  metadata[checksum_key] = settings.data_checksum;
  return metadata;
}

bool has_same_classes(const Metadata& recorded, const Settings& settings) {
  return with_lost_letters(recorded_classes(recorded, settings.out), settings.classes) == settings.classes;
}

Values inherited_values(const Settings& settings) {
  const std::string file = weights_file(settings.init);
  // A resumed run does not need it, and a new one says that it is missing when it loads it.
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return {};
  Values values = recorded_values(load_safetensors_metadata(file), file);
  if (!settings.model.empty() && values.contains("model") && values["model"].words.front() != settings.model) return {};
  for (const char* name : {"precision", "half-weights", "eval-crop", "eval-batch-size", "tta"}) values.erase(name);
  return values;
}

void resolve_saved_settings(const char* command, const Options& options, const Values& flags, Settings& settings) {
  assign(options, flags);
  if (settings.weights.empty())
    detail::fail<InputError>("{}: --weights is required; give a .safetensors file", command);
  const std::string file = weights_file(settings.weights);
  if (std::error_code ignored;
      !std::filesystem::exists(file, ignored) && exists(checkpoints_path(settings.weights), ignored)) {
    detail::fail<InputError>(
        "{}: the run in {} has no model.safetensors yet; finish it with --resume, or take a checkpoint's weights with "
        "`tessera export`",
        command, settings.weights);
  }
  const Metadata metadata = load_safetensors_metadata(file);
  Values values = flags;
  values.merge(recorded_values(metadata, file));
  if (!metadata.contains(classes_key)) values.merge(published_values(file, values));
  assign(options, values);
  require_model(command, settings);
  values.merge(model_values(settings.model));
  assign(options, values);
  settings.classes = recorded_classes(metadata, file);
}

}  // namespace tessera::cli
