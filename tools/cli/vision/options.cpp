#include "tools/cli/vision/options.h"

#include "core/errors/fail.h"
#include "tools/cli/vision/models.h"

namespace tessera::cli {
namespace {

class Defaults {
 public:
  explicit Defaults(std::string recipe) : recipe_(std::move(recipe)) {}

  template <class T>
  Defaults& set(const char* name, const T& value) {
    values_[name] = {{detail::text("{}", value)}, "the " + recipe_ + " recipe's " + name};
    return *this;
  }

  /// `chosen` is the user's optimizer, or empty. `lr` suits the recipe's own.
  void set_optimizer(const std::string& own, const std::string& chosen, double lr, bool decays) {
    const bool sgd = (chosen.empty() ? own : chosen) == "sgd";
    if ((chosen.empty() ? own : chosen) == "muon") set("momentum", 0.95).set("nesterov", true);
    const double usual_lr = sgd ? 0.01 : 1e-3;
    const double usual_decay = sgd ? 5e-4 : 0.05;
    set("optimizer", own)
        .set("lr", sgd == (own == "sgd") ? lr : usual_lr)
        .set("weight-decay", decays ? usual_decay : 0);
  }

  Values take() { return std::move(values_); }

 private:
  std::string recipe_;
  Values values_;
};

void add_baseline(Defaults& d, const ModelSpec& spec, const std::string& optimizer) {
  d.set_optimizer(spec.optimizer, optimizer, spec.lr, true);
  d.set("epochs", spec.epochs).set("batch-size", spec.batch_size).set("nesterov", true);
  d.set("shuffle", true).set("flip", true).set("crop-padding", 4).set("label-smoothing", 0.1);
  d.set("schedule", "cosine").set("warmup", 0.15);
}

void add_plain(Defaults& d, const ModelSpec& spec, const std::string& optimizer) {
  d.set_optimizer("sgd", optimizer, 0.01, false);
  d.set("epochs", spec.epochs).set("batch-size", 128).set("shuffle", false).set("warmup", 0);
}

/// It has a size for micro-batches and none for the batch, which therefore grows with the ranks.
void add_deit(Defaults& d, const std::string& optimizer) {
  d.set_optimizer("adamw", optimizer, 1e-3, true);
  d.set("depth", 12).set("gelu", "erf").set("norm-eps", 1e-5).set("weight-init", "deit").set("decay-all", false);
  d.set("epochs", 300).set("schedule", "deit").set("warmup", 5.0 / 300).set("final-lr-factor", 0.01);
  d.set("normalize", "imagenet").set("resized-crop", true).set("flip", true).set("rand-augment", 2).set("erase", 0.25);
  d.set("mixup", 0.8).set("cutmix", 1).set("label-smoothing", 0.1);
  d.set("eval-crop", 0.875).set("eval-every", 1000).set("eval-batches", 100000).set("checkpoint-every", 5000);
  d.set("loss-scale", 0x1p30).set("loss-scale-interval", 2000).set("loss-scale-hysteresis", 1);
}

/// speedrun.cpp has the rest, and the credits.
void add_speedrun(Defaults& d, const std::string& optimizer) {
  d.set_optimizer("muon", optimizer, 1e-3, true);
  d.set("epochs", 8).set("batch-size", 2000).set("schedule", "linear").set("warmup", 0).set("label-smoothing", 0.2);
  d.set("normalize", "cifar10")
      .set("crop-padding", 2)
      .set("crop-reflect", true)
      .set("flip", true)
      .set("alternate-flips", true);
  d.set("tta", "shift").set("eval-batch-size", 2000).set("checkpoint-every", 0);
}

void add_model(Defaults& d, const std::string& model) {
  if (model == "resnet18") d.set("normalize", "imagenet");
  if (model == "vit-base") d.set("depth", 12).set("gelu", "erf").set("norm-eps", 1e-12);
}

}  // namespace

std::string default_recipe(const std::string& model) { return model == "speedrun" ? "speedrun" : "baseline"; }

Values model_values(const std::string& model) {
  Defaults defaults(model);
  add_model(defaults, model);
  return defaults.take();
}

Values recipe_values(const std::string& recipe, const std::string& model, const std::string& optimizer) {
  Defaults defaults(recipe);
  add_model(defaults, model);
  if (recipe == "speedrun") add_speedrun(defaults, optimizer);
  if (recipe == "baseline") add_baseline(defaults, model_spec(model), optimizer);
  if (recipe == "plain") add_plain(defaults, model_spec(model), optimizer);
  if (recipe == "deit") add_deit(defaults, optimizer);
  if (model == "speedrun" && (optimizer == "muon" || (optimizer.empty() && recipe == "speedrun"))) {
    defaults.set("lr", 0.24).set("momentum", 0.6).set("weight-decay", 2e-6);
  }
  return defaults.take();
}

}  // namespace tessera::cli
