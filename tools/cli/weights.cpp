#include "tools/cli/weights.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/safetensors.h"
#include "distributed/checkpoint.h"
#include "nn/init.h"
#include "nn/linear.h"
#include "tools/cli/models.h"
#include "tools/cli/recipes.h"
#include "tools/cli/setup.h"
#include "tools/cli/words.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/json_object.h"

namespace tessera::cli {
namespace {

constexpr std::array recorded_options = {"model",     "precision",       "half-weights", "depth",    "width",
                                         "heads",     "patch-size",      "gelu",         "norm-eps", "normalize",
                                         "eval-crop", "eval-batch-size", "image-size",   "tta"};
constexpr const char* classes_key = "tessera.classes";

/// The class token and the positions start that way in any case.
void initialise_as_deit(const nn::Module& model) {
  for (const auto& [path, module] : model.named_modules()) {
    const auto* linear = dynamic_cast<const nn::Linear*>(module);
    if (linear == nullptr) continue;
    nn::init::trunc_normal_(linear->weight, 0, 0.02);
    if (linear->bias.defined()) nn::init::zeros_(linear->bias);
  }
}

std::string metadata_key(const std::string& option) { return "tessera." + option; }

bool is_from_transformers(const detail::SafetensorsReader& file) { return file.contains("vit.embeddings.cls_token"); }

StateDict read_weights(const std::string& file) {
  const StateDict weights = load_safetensors(file);
  return is_from_transformers(detail::SafetensorsReader(file)) ? nn::models::vit_weights_from_transformers(weights)
                                                               : weights;
}

/// A file that cannot be read says so itself, without blaming the model.
void blaming_model(const Settings& settings, const std::string& file,
                   const std::function<void(bool is_foreign)>& load) {
  const bool is_foreign = is_from_transformers(detail::SafetensorsReader(file));
  try {
    load(is_foreign);
  } catch (const InputError& error) {
    detail::fail<InputError>("{} does not fit --model {}: {}", file, settings.model, error.what());
  }
}

Values recorded_values(const Metadata& metadata, const std::string& file) {
  Values values;
  for (const char* name : recorded_options) {
    if (const auto found = metadata.find(metadata_key(name)); found != metadata.end()) {
      values[name] = {{found->second}, file + ": " + found->first};
    }
  }
  return values;
}

std::vector<std::string> recorded_classes(const Metadata& metadata, const std::string& file) {
  if (!metadata.contains(classes_key)) return {};
  try {
    return nlohmann::json::parse(metadata.at(classes_key)).get<std::vector<std::string>>();
  } catch (const nlohmann::json::exception&) {
    detail::fail<InputError>("{}: {} is not a JSON list of names", file, classes_key);
  }
}

}  // namespace

std::unique_ptr<nn::Module> build_model(const Settings& settings, Device device) {
  std::unique_ptr<nn::Module> model = model_spec(settings.model).make(settings);
  if (settings.weight_init == "deit") initialise_as_deit(*model);
  model->to(device);
  const train::TrainerOptions options = trainer_options(settings);
  detail::set_precision(*model, options.precision, options.half_weights);
  return model;
}

std::string weights_file(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? (std::filesystem::path(path) / "model.safetensors").string()
                                                      : path;
}

void load_weights(const dist::Parallel& parallel, const Settings& settings, const std::string& path) {
  const std::string file = weights_file(path);
  blaming_model(settings, file, [&](bool is_foreign) {
    if (is_foreign) {
      parallel.model().load_state_dict(read_weights(file));
    } else {
      dist::load_model(parallel.model(), file, parallel.mesh().all());
    }
  });
}

void load_initial_weights(const dist::Parallel& parallel, const Settings& settings) {
  if (saved_class_count(settings, settings.init).value_or(settings.num_classes()) == settings.num_classes()) {
    return load_weights(parallel, settings, settings.init);
  }
  const std::string file = weights_file(settings.init);
  blaming_model(settings, file, [&](bool /*is_foreign*/) {
    StateDict weights = read_weights(file);
    const std::string head = model_spec(settings.model).head;
    for (const auto& [name, parameter] : parallel.model().named_parameters()) {
      if (name.starts_with(head + ".")) weights[name] = parallel.full_master(parameter);
    }
    parallel.model().load_state_dict(weights);
  });
}

std::optional<int64_t> saved_class_count(const Settings& settings, const std::string& path) {
  const detail::SafetensorsReader file(weights_file(path));
  const std::string name =
      std::string(is_from_transformers(file) ? "classifier" : model_spec(settings.model).head) + ".weight";
  if (!file.contains(name) || file.entry(name).shape.size() != 2 || file.entry(name).shape.numel() == 0) return {};
  return file.entry(name).shape[0];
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
  return metadata;
}

bool has_same_classes(const Metadata& recorded, const Settings& settings) {
  return recorded.contains(classes_key) && recorded.at(classes_key) == weights_metadata(settings).at(classes_key);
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
  const Metadata metadata = load_safetensors_metadata(file);
  Values values = flags;
  values.merge(recorded_values(metadata, file));
  assign(options, values);
  require_model(command, settings);
  values.merge(model_values(settings.model));
  assign(options, values);
  settings.classes = recorded_classes(metadata, file);
}

}  // namespace tessera::cli
