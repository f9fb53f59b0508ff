// Measures as tools/bench/bench.py measures PyTorch: the same optimizers, input layout and timing.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <iostream>

#include "core/dispatch/work_counter.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/memory_check.h"
#include "tools/cli/commands/profile.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/workload.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/json_object.h"
#include "tools/trainer/step.h"

namespace tessera::cli {
namespace {

using Clock = std::chrono::steady_clock;

struct Measurement {
  double step_seconds = 0;
  double startup_seconds = 0;
  double tflops = 0;
  bool is_replayed = false;
  int64_t peak_bytes = 0;
  std::string profile;

  int64_t peak_mib() const { return peak_bytes / (int64_t{1} << 20U); }
};

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// The settings for one MODEL:BATCH operand.
Settings bench_settings(Settings settings, const std::string& word, const Values& flags) {
  const size_t colon = word.rfind(':');
  const double batch = colon != std::string::npos && colon > 0 ? parse_number(word.substr(colon + 1)).value_or(0) : 0;
  if (batch < 1 || batch > 1e9 || batch != std::floor(batch)) {
    detail::fail<InputError>("bench: '{}' is not MODEL:BATCH with a batch of 1 to 1e9, as in convnet:128", word);
  }
  assign(options_of(in_train, settings), {{"model", {{word.substr(0, colon)}, "bench"}}});
  require_model("bench", settings);
  settings.batch_size = static_cast<int64_t>(batch);
  settings.optimizer = model_of(settings).baseline.optimizer;
  const Options options = options_of(in_bench, settings);
  assign(options, model_values(settings));
  assign(options, values_of(workload_of(settings).bench_defaults, "the benchmark"));
  assign(options, flags);
  workload_of(settings).read_model(settings);
  return settings;
}

/// One command may time models of several workloads, so a flag needs to suit only one of them.
void refuse_flags_of_no_case(const std::vector<Settings>& cases, Values flags) {
  Settings unused;
  const Options options = options_of(in_bench, unused);
  for (const Option& option : options) {
    if (std::ranges::any_of(cases, [&](const Settings& own) { return option.suits_model(own); }))
      flags.erase(option.name);
  }
  refuse_foreign_options(options, flags, cases.front());
}

std::unique_ptr<optim::Optimizer> bench_optimizer(const nn::Module& model, const Settings& settings) {
  if (settings.optimizer == "sgd") {
    return std::make_unique<optim::SGD>(model.parameters(), optim::SGDOptions{.lr = 1e-3, .momentum = 0.9});
  }
  return std::make_unique<optim::AdamW>(model.parameters(), optim::AdamOptions{.lr = 1e-4});
}

double flops_per_sample(const Settings& settings) {
  const Workload& workload = workload_of(settings);
  const std::unique_ptr<nn::Module> model = workload.make_model(settings);
  model->to(Device::meta());
  const data::Batch batch = workload.meta_batch(settings, 2, DType::f32);
  detail::WorkCounter counter;
  forward(*model, settings, batch).sum().backward();
  return counter.total().flops / 2;
}

Measurement measure(const Settings& settings, Device device) {
  const Workload& workload = workload_of(settings);
  empty_cache(device);
  reset_peak_memory_stats(device);
  const Clock::time_point start = Clock::now();
  const std::unique_ptr<nn::Module> model = workload.make_model(settings);
  model->to(device);
  const std::unique_ptr<optim::Optimizer> optimizer = bench_optimizer(*model, settings);
  dist::Parallel alone = detail::on_one_rank(*model);
  detail::TrainStep step(alone, *optimizer, workload.make_task(*model, settings), trainer_options(settings));
  data::Batch batch = workload.random_batch(settings, device);

  const auto seconds_per_step = [&](int64_t count) {
    synchronize(device);
    const Clock::time_point first = Clock::now();
    for (int64_t i = 0; i < count; ++i, ++batch.step) step(batch);
    synchronize(device);
    return seconds_since(first) / static_cast<double>(count);
  };

  Measurement result;
  seconds_per_step(1);
  result.startup_seconds = seconds_since(start);
  // Warm up until a step has been replayed twice, because the second replay captures the CUDA graph.
  const bool asks_for_graph = mode_of(settings) == train::Mode::graph;
  const auto is_settling = [&] { return step.graph_stats().replays < 2 && step.graph_stats().recordings < 8; };
  while (asks_for_graph && is_settling()) seconds_per_step(1);
  result.is_replayed = asks_for_graph && step.graph_stats().replays > 0;
  const int64_t count = std::max<int64_t>(1, static_cast<int64_t>(0.25 / seconds_per_step(3)));
  std::array<double, 5> rounds{};
  for (double& seconds : rounds) seconds = seconds_per_step(count);
  std::sort(rounds.begin(), rounds.end());
  result.step_seconds = rounds[rounds.size() / 2];
  const double flops = flops_per_sample(settings) * static_cast<double>(settings.batch_size);
  result.tflops = flops / result.step_seconds / 1e12;
  result.peak_bytes = memory_stats(device).peak_allocated_bytes;
  if (!settings.profile) return result;

  StepProfile profile;
  const train::RunPlan plan{.steps = StepProfile::warm_up_steps + StepProfile::profiled_steps};
  profile.on_begin(plan);
  for (int64_t done = 1; done <= plan.steps; ++done) {
    seconds_per_step(1);
    profile.on_update(done);
  }
  result.profile = profile.report(detail::text("{}-{}.profile.json", short_name(settings.model), settings.batch_size));
  return result;
}

double rounded(double value, int digits) { return std::round(value * std::pow(10, digits)) / std::pow(10, digits); }

std::string json_row(const Settings& settings, const Measurement& result, const std::string& mode, Device device) {
  detail::JsonObject row;
  row.string("model", settings.model).integer("batch", settings.batch_size).string("mode", mode);
  row.string("precision", settings.precision);
  row.number("step_ms", rounded(result.step_seconds * 1e3, 4)).number("startup_s", rounded(result.startup_seconds, 2));
  row.number("tflops", rounded(result.tflops, 3)).integer("peak_bytes", result.peak_bytes);
  if (device.is_cuda()) row.integer("peak_mib", result.peak_mib());
  if (const std::optional<int64_t> tokens = workload_of(settings).tokens_per_sample(settings)) {
    row.number("tokens_per_s", rounded(static_cast<double>(*tokens * settings.batch_size) / result.step_seconds, 1));
  }
  return row.line();
}

std::string table_row(const Settings& settings, const Measurement& result, const std::string& mode) {
  return detail::text("{:<10}{:>6}  {:<6}{:>11.3f}{:>11.2f}{:>9.3f}{:>10}\n", short_name(settings.model),
                      settings.batch_size, mode, result.step_seconds * 1e3, result.startup_seconds, result.tflops,
                      result.peak_mib());
}

}  // namespace

void run_bench(const Arguments& arguments) {
  Settings settings;
  assign(options_of(in_bench, settings), arguments.flags);
  if (arguments.operands.empty()) detail::fail<InputError>("bench: no model was given; name one, as in convnet:128");
  std::vector<Settings> cases;
  cases.reserve(arguments.operands.size());
  for (const std::string& word : arguments.operands) cases.push_back(bench_settings(settings, word, arguments.flags));
  refuse_flags_of_no_case(cases, arguments.flags);
  start_device(settings);  // A missing device is refused before anything is printed.

  if (!settings.json) std::cout << "model      batch  mode      step_ms  startup_s   tflops  peak_mib\n";
  for (Settings& own : cases) {
    const Device device = start_device(own);
    if (const auto too_large = memory_problem(*build_model(own, Device::meta()), own)) throw InputError(*too_large);
    const Measurement result = measure(own, device);
    const std::string mode = result.is_replayed ? "graph" : "eager";
    std::cout << (settings.json ? json_row(own, result, mode, device) : table_row(own, result, mode)) << std::flush;
    (settings.json ? std::cerr : std::cout) << result.profile << std::flush;
  }
}

}  // namespace tessera::cli
