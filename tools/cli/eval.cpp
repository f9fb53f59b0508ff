#include <iostream>

#include "core/fail.h"
#include "tools/cli/commands.h"
#include "tools/cli/loaders.h"
#include "tools/cli/setup.h"
#include "tools/cli/weights.h"
#include "tools/trainer/evaluate.h"
#include "tools/trainer/json_object.h"

namespace tessera::cli {

void run_eval(const Arguments& arguments) {
  Settings settings;
  const Options options = options_of(in_eval, settings);
  assign(options, arguments.flags);
  if (settings.weights.empty()) detail::fail<InputError>("eval: --weights is required; give a .safetensors file");
  if (settings.trainer.eval_batches == 0) detail::fail<InputError>("--eval-batches: 0 scores nothing; give 1 or more");
  assign(options, recorded_values(settings.weights));
  assign(options, arguments.flags);
  require_model("eval", settings);

  const Device device = start_device(settings);
  const std::unique_ptr<nn::Module> model = build_model(settings, device, settings.weights);
  data::DataLoader loader = test_loader(load_data(settings, /*test_only=*/true).test, settings, device);
  warn_about_unused(options, arguments.flags, settings);

  const train::TrainerOptions how = trainer_options(settings);
  const train::Evaluation scores =
      train::evaluate(*model, loader, train::classification(),
                      {.precision = how.precision, .half_weights = how.half_weights, .max_batches = how.eval_batches});
  if (settings.json) {
    detail::JsonObject line;
    for (const auto& [name, value] : scores.metrics) line.number(name, value);
    std::cout << line.number("loss", scores.loss).integer("samples", scores.samples).line();
  } else {
    for (const auto& [name, value] : scores.metrics) std::cout << detail::text("{} {:.4f}  ", name, value);
    std::cout << detail::text("loss {:#.4g}  on {} images\n", scores.loss, scores.samples);
  }
}

}  // namespace tessera::cli
