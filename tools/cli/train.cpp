#include <algorithm>
#include <filesystem>
#include <iostream>

#include "core/atomic_file.h"
#include "core/fail.h"
#include "tools/cli/commands.h"
#include "tools/cli/config_file.h"
#include "tools/cli/loaders.h"
#include "tools/cli/optimization.h"
#include "tools/cli/setup.h"
#include "tools/cli/train_settings.h"
#include "tools/cli/weights.h"
#include "tools/cli/words.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/progress.h"
#include "tools/trainer/run_directory.h"
#include "tools/trainer/status_line.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::text;

/// The scaler would refuse them too, but only after the data has been fetched.
void check_layer_names(const nn::Module& model, const optim::LayerScalerOptions& layers) {
  std::vector<std::string> names;
  for (const auto& [path, module] : model.named_modules()) {
    if (!path.empty()) names.push_back(path);
  }
  for (const auto& [name, scale] : layers.scales) {
    if (std::find(names.begin(), names.end(), name) != names.end()) continue;
    detail::fail<InputError>("--layer-scale: the model has no module '{}'; it has {}", name, join(names, ", "));
  }
}

std::string unused_folder(const std::string& model) {
  for (int number = 1;; ++number) {
    std::string folder = text("runs/{}-{}", model, number);
    if (std::error_code ignored; !fs::exists(folder, ignored)) return folder;
  }
}

/// With absolute paths, so that it works from any folder.
std::string repeatable_config(Settings settings) {
  if (!is_named_dataset(settings.data)) settings.data = fs::absolute(settings.data).string();
  if (!settings.init.empty()) settings.init = fs::absolute(settings.init).string();
  return config_text(options_of(in_train, settings), settings);
}

std::string opening_line(const nn::Module& model, const Settings& settings, int64_t steps) {
  int64_t parameters = 0;
  for (const Tensor& parameter : model.parameters()) parameters += parameter.numel();
  return text("{} ({} parameters) on {}: {} steps of {} images, {} on {}\n", settings.model, parameters, settings.data,
              steps, settings.batch_size, settings.precision, settings.device);
}

std::string closing_line(const train::FitResult& result, const std::string& folder) {
  const std::string skipped =
      result.skipped_steps == 0 ? "" : text(" ({} skipped: gradients not finite)", result.skipped_steps);
  return text("{} steps{} in {}; the weights and metrics are in {}\n", result.steps, skipped,
              detail::clock_time(result.seconds), folder);
}

}  // namespace

void run_train(const Arguments& arguments) {
  Settings settings;
  const Options options = options_of(in_train, settings);
  const Values given = resolve_train_settings(options, arguments.flags, settings);
  if (settings.out.empty()) settings.out = unused_folder(settings.model);
  train::RunDirectory::check_unused(settings.out);

  const Device device = start_device(settings);
  train::TrainerOptions how = trainer_options(settings);
  const std::unique_ptr<nn::Module> model = build_model(settings, device, settings.init);
  check_layer_names(*model, how.layer_scaler);
  const std::unique_ptr<optim::Optimizer> optimizer = make_optimizer(*model, settings);
  const data::Splits images = load_data(settings, /*test_only=*/false);
  data::DataLoader train_batches = train_loader(images.train, settings, device);
  data::DataLoader test_batches = test_loader(images.test, settings, device);
  const int64_t steps = total_steps(settings, images.train.size());
  how.steps = steps;
  how.epochs.reset();
  how.schedule = make_schedule(settings, steps);
  train::Trainer trainer(*model, *optimizer, train::classification(settings.label_smoothing), how);

  // All input has been checked by now, so a refused run leaves no folder behind.
  train::RunDirectory run(settings.out);
  detail::write_file_atomically(run.path() / "config.toml", repeatable_config(settings));
  warn_about_unused(options, given, settings);
  std::cout << opening_line(*model, settings, steps) << std::flush;
  train::ProgressBar progress({.unit = "images"});
  trainer.add_callback(run);
  trainer.add_callback(progress);

  const train::FitResult result = trainer.fit(train_batches, test_batches);
  run.save_model(*model, detail::dtype_of(precision_named(settings.save_precision)), weights_metadata(settings));
  run.save_summary(result);
  std::cout << closing_line(result, settings.out);
}

}  // namespace tessera::cli
