#include "tools/cli/weights.h"

#include <array>

#include "core/fail.h"
#include "distributed/checkpoint.h"
#include "nn/init.h"
#include "nn/linear.h"
#include "tools/cli/models.h"
#include "tools/cli/setup.h"
#include "tools/trainer/forward.h"

namespace tessera::cli {
namespace {

constexpr std::array recorded_options = {"model",    "precision", "half-weights", "depth",
                                         "width",    "heads",     "patch-size",   "gelu",
                                         "norm-eps", "normalize", "eval-crop",    "eval-batch-size"};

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

}  // namespace

std::unique_ptr<nn::Module> build_model(const Settings& settings, Device device) {
  std::unique_ptr<nn::Module> model = model_spec(settings.model).make(settings);
  if (settings.weight_init == "deit") initialise_as_deit(*model);
  model->to(device);
  const train::TrainerOptions options = trainer_options(settings);
  detail::set_precision(*model, options.precision, options.half_weights);
  return model;
}

void load_weights(const dist::Parallel& parallel, const Settings& settings, const std::string& file) {
  load_safetensors_metadata(file);  // A file that cannot be read says so itself, without blaming the model.
  try {
    dist::load_model(parallel.model(), file, parallel.mesh().all());
  } catch (const InputError& error) {
    detail::fail<InputError>("{} does not fit --model {}: {}", file, settings.model, error.what());
  }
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
  return metadata;
}

Values recorded_values(const std::string& file) {
  const Metadata metadata = load_safetensors_metadata(file);
  Values values;
  for (const char* name : recorded_options) {
    if (const auto found = metadata.find(metadata_key(name)); found != metadata.end()) {
      values[name] = {{found->second}, file + ": " + found->first};
    }
  }
  return values;
}

}  // namespace tessera::cli
