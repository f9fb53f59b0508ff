#include "tools/cli/weights.h"

#include "core/fail.h"
#include "core/safetensors.h"
#include "distributed/checkpoint.h"
#include "nn/init.h"
#include "nn/linear.h"
#include "tools/cli/models.h"
#include "tools/cli/setup.h"
#include "tools/trainer/forward.h"

namespace tessera::cli {
namespace {

/// The class token and the positions start that way in any case.
void initialise_as_deit(const nn::Module& model) {
  for (const auto& [path, module] : model.named_modules()) {
    const auto* linear = dynamic_cast<const nn::Linear*>(module);
    if (linear == nullptr) continue;
    nn::init::trunc_normal_(linear->weight, 0, 0.02);
    if (linear->bias.defined()) nn::init::zeros_(linear->bias);
  }
}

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

}  // namespace tessera::cli
