#include "tools/cli/commands/setup.h"

#include <iostream>

#include "core/dispatch/backend.h"
#include "core/errors/fail.h"
#include "core/random.h"
#include "core/settings.h"
#include "tools/cli/options/words.h"

namespace tessera::cli {
namespace {

using detail::fail;

Device device_named(const std::string& given) {
  const std::string name = canonical(given);
  if (name == "cpu") return Device::cpu();
  if (name != "cuda" && !name.starts_with("cuda:")) {
    fail<InputError>("--device: '{}' is not available; use cpu, cuda or cuda:N", given);
  }
  const Device device(name);
  std::string why_not;
  if (detail::find_backend(DeviceType::cuda, &why_not) == nullptr) {
    fail<InputError>("--device: {} is not available: {}; use --device cpu", name, why_not);
  }
  if (const int count = device_count(DeviceType::cuda); device.index() >= count) {
    fail<InputError>("--device: {} does not exist; the last GPU is cuda:{}", name, count - 1);
  }
  return device;
}

void add_layer_scale(optim::LayerScalerOptions& options, const std::string& word) {
  if (canonical(word) == "auto") {
    options.automatic = true;
    return;
  }
  const std::vector<std::string> parts = split(word, '=');
  const double scale = parts.size() == 2 ? parse_number(parts[1]).value_or(0) : 0;
  if (parts[0].empty() || scale <= 0) {
    fail<InputError>("--layer-scale: '{}' is neither auto nor NAME=X with X above 0, as in fc1=1024", word);
  }
  options.scales[parts[0]] = scale;
}

void check_bounds(const std::string& flag, double scale, const optim::ScalePolicy& policy) {
  if (scale >= policy.min_scale && scale <= policy.max_scale) return;
  fail<InputError>("{0}: {1} is not between {0}-min {2} and {0}-max {3}; change one of the three", flag, scale,
                   policy.min_scale, policy.max_scale);
}

}  // namespace

Device start_device(Settings& settings) {
  const Device device = settings.device.empty() ? default_device() : device_named(settings.device);
  settings.device = device == Device::cuda() ? "cuda" : to_string(device);
  if (settings.precision.empty()) settings.precision = device.is_cuda() ? "bf16" : "fp32";
  start_rank(settings);
  return device;
}

void start_rank(const Settings& settings) {
  if (settings.threads) set_num_threads(static_cast<int>(*settings.threads));
  set_deterministic(settings.deterministic);
  set_autotune(settings.autotune);
  manual_seed(static_cast<uint64_t>(settings.seed));
}

train::Precision precision_named(const std::string& name) {
  if (name == "fp64") return train::Precision::fp64;
  if (name == "fp32") return train::Precision::fp32;
  return name == "bf16" ? train::Precision::bf16 : train::Precision::fp16;
}

train::Mode mode_of(const Settings& settings) {
  const bool offloads = settings.layout.parallel.offload;
  if (settings.mode == "graph" && (offloads || settings.trainer.detect_anomaly)) {
    fail<InputError>("--mode: graph cannot be used with {}, which waits for the host in every step; use eager",
                     offloads ? "--offload" : "--detect-anomaly");
  }
  // Graph mode has not run on a real GPU, so it is not the default there.
  const bool suits_graphs = settings.device == "cpu" && !offloads && !settings.trainer.detect_anomaly;
  return settings.mode == "graph" || (settings.mode.empty() && suits_graphs) ? train::Mode::graph : train::Mode::eager;
}

train::TrainerOptions trainer_options(const Settings& settings) {
  train::TrainerOptions options = settings.trainer;
  options.precision = precision_named(settings.precision);
  options.mode = mode_of(settings);
  options.keep_gradients = false;
  options.half_weights = options.half_weights && settings.precision.ends_with("16");
  if (settings.clip_norm > 0) options.clip_norm = settings.clip_norm;
  if (options.eval_every == 0) options.eval_every.reset();
  options.checkpoints.keep_last = static_cast<int>(settings.keep_checkpoints);

  if (options.precision == train::Precision::fp16) {
    check_bounds("--loss-scale", options.loss_scaler.init_scale, options.loss_scaler.policy);
  }
  optim::LayerScalerOptions& layers = options.layer_scaler;
  for (const std::string& word : settings.layer_scales) add_layer_scale(layers, word);
  for (const auto& [name, scale] : layers.scales) check_bounds("--layer-scale", scale, layers.policy);
  if (layers.automatic && layers.policy.min_scale > layers.policy.max_scale) {
    fail<InputError>("--layer-scale-min: {} is above --layer-scale-max {}", layers.policy.min_scale,
                     layers.policy.max_scale);
  }
  return options;
}

void warn(const std::string& message) { std::cerr << "tessera: warning: " << message << '\n'; }

void warn_about_unused(const Options& options, const Values& given, const Settings& settings) {
  for (const Option& option : options) {
    const auto found = given.find(option.name);
    if (found == given.end() || option.applies(settings)) continue;
    warn(found->second.origin + " has no effect without " + option.condition.needs);
  }
}

}  // namespace tessera::cli
