#include "tools/cli/recipes.h"

#include "core/fail.h"
#include "tools/cli/models.h"

namespace tessera::cli {

Values recipe_values(const std::string& recipe, const std::string& model, const std::string& optimizer) {
  Values values;
  const auto set = [&](const char* name, const auto& value) {
    values[name] = {{detail::text("{}", value)}, "the " + recipe + " recipe's " + name};
  };
  const ModelSpec& spec = model_spec(model);
  const bool baseline = recipe == "baseline";
  const std::string own_optimizer = baseline ? spec.optimizer : "sgd";
  const bool sgd = (optimizer.empty() ? own_optimizer : optimizer) == "sgd";

  set("optimizer", own_optimizer);
  set("epochs", spec.epochs);
  set("lr", sgd ? 0.01 : 1e-3);
  if (baseline && sgd == (own_optimizer == "sgd")) set("lr", spec.lr);
  const double decay = sgd ? 5e-4 : 0.05;
  set("weight-decay", baseline ? decay : 0.0);
  set("batch-size", baseline ? spec.batch_size : 128);
  set("nesterov", baseline);
  set("shuffle", baseline);
  set("flip", baseline);
  set("crop-padding", baseline ? 4 : 0);
  set("label-smoothing", baseline ? 0.1 : 0.0);
  set("schedule", baseline ? "cosine" : "constant");
  set("warmup", baseline ? 0.15 : 0.0);
  return values;
}

}  // namespace tessera::cli
