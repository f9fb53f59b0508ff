#include <cmath>
#include <iostream>

#include "core/errors/fail.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/planner.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/optimization.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/workload.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/json_object.h"

namespace tessera::cli {
namespace {

using detail::text;

constexpr double giga = 1e9;
constexpr double tera = 1e12;

Settings resolve_settings(const Values& flags) {
  Settings settings;
  const Options options = options_of(in_plan, settings);
  assign(options, flags);
  require_model("plan", settings);
  refuse_foreign_options(options, flags, settings);
  if (!settings.layout.ranks || !settings.plan.memory) {
    detail::fail<InputError>("plan: --ranks and --memory are required, as in --ranks 8 --memory 80");
  }
  if (!flags.contains("recipe")) settings.recipe = model_of(settings).recipe;
  assign(options_of(in_train, settings), recipe_values(settings, flags.contains("optimizer")));
  assign(options, flags);
  if (settings.precision.empty()) settings.precision = "bf16";
  if (settings.batch_size == 0) {
    settings.batch_size = settings.trainer.micro_batch_size.value_or(default_micro_batch_size) * *settings.layout.ranks;
  }
  const Workload& workload = workload_of(settings);
  if (workload.adapts_batch && !flags.contains("batch-size")) {
    settings.batch_size =
        round_batch_up(settings.batch_size, settings.trainer.micro_batch_size.value_or(1) * *settings.layout.ranks);
  }
  workload.read_model(settings);

  // The search has layouts with a tensor axis.
  settings.layout.sizes[detail::Axis::tensor] = settings.layout.ranks;
  warn_about_unused(options, flags, settings);
  return settings;
}

dist::TrainingJob training_job(const Settings& settings) {
  const Workload& workload = workload_of(settings);
  const DType dtype = detail::dtype_of(precision_named(settings.precision));
  const train::Task task = workload.make_task(*build_model(settings, Device::meta()), settings);
  return {.make_model = [&settings] { return build_model(settings, Device::meta()); },
          .sample = workload.meta_batch(settings, 1, detail::compute_type(dtype)),
          .batch_size = settings.batch_size,
          .loss = task.loss,
          .make_optimizer = [&settings](const nn::ModuleBase& model) { return make_optimizer(model, settings, 1); },
          .parallel = settings.layout.parallel,
          .pass = {.micro_batch_size = settings.trainer.micro_batch_size,
                   .autocast = dtype,
                   .loss_terms = task.loss_terms,
                   .side_inputs = task.side_inputs,
                   .balance_loss = task.balance_loss,
                   .token_mask = task.token_mask}};
}

dist::PlannerOptions planner_options(const Settings& settings) {
  const PlanSettings& plan = settings.plan;
  dist::Hardware hardware;
  if (plan.tflops) hardware.flops = *plan.tflops * tera;
  if (plan.memory_bandwidth) hardware.memory_bandwidth = *plan.memory_bandwidth * giga;
  if (plan.ranks_per_host) hardware.ranks_per_host = static_cast<int>(*plan.ranks_per_host);
  if (plan.host_bandwidth) hardware.host_bandwidth = *plan.host_bandwidth * giga;
  if (plan.network_bandwidth) hardware.network_bandwidth = *plan.network_bandwidth * giga;
  return {.ranks = static_cast<int>(*settings.layout.ranks),
          .memory_bytes = std::llround(*plan.memory * giga),
          .max_layouts = static_cast<int>(plan.layouts),
          .hardware = hardware};
}

/// The option's value as it is typed after its flag.
std::string typed_value(const Option& option) {
  if (const auto* const word = std::get_if<std::string*>(&option.field)) return shell_word(**word);
  if (!option.is_list()) return toml_value(option).value_or("");
  std::vector<std::string> words = *std::get<std::vector<std::string>*>(option.field);
  for (std::string& word : words) word = shell_word(word);
  return join(words, " ");
}

/// The flags of `train` that every layout shares.
std::string job_flags(Settings settings, const Values& given) {
  std::string flags = text("--model {} --ranks {} --batch-size {} --precision {}", shell_word(settings.model),
                           *settings.layout.ranks, settings.batch_size, settings.precision);
  for (const Option& option : options_of(in_train, settings)) {
    const std::string flag = "--" + option.name + " ";
    const bool is_per_layout = option.name == "micro-batch-size" || option.name == "sequence-parallel";
    if (!given.contains(option.name) || is_per_layout || flags.find(flag) != std::string::npos) continue;
    const std::string value = typed_value(option);
    flags += option.is_switch() ? (value == "true" ? " --" : " --no-") + option.name : text(" {}{}", flag, value);
  }
  return flags;
}

std::string layout_flags(const dist::Layout& layout, const Settings& settings) {
  const dist::MeshOptions& mesh = layout.mesh;
  std::string flags;
  for (const detail::AxisTraits& row : detail::mesh_axes) {
    if (row.axis == detail::inferred_axis || mesh.*row.size > 1) flags += text(" --{} {}", row.flag, mesh.*row.size);
  }
  if (mesh.expert > 1) flags += text(" --ep {}", mesh.expert);
  if (layout.zero_stage > 0) flags += text(" --zero {}", layout.zero_stage);
  flags += text(" --micro-batch-size {}", layout.micro_batch_size);
  if (layout.schedule != dist::Layout().schedule)
    flags += text(" --pp-schedule {}", detail::traits_of(layout.schedule).name);
  if (mesh.tensor > 1 && settings.layout.parallel.sequence_parallel) flags += " --sequence-parallel";
  if (layout.recompute) flags += " --recompute";
  return flags.substr(1);
}

std::string json_lines(const dist::LayoutReport& report, const Settings& settings, const std::string& shared_flags) {
  std::string lines;
  for (const dist::LayoutEstimate& estimate : report.layouts) {
    detail::JsonObject line;
    line.string("flags", shared_flags + " " + layout_flags(estimate.layout, settings));
    line.integer("estimated_peak_bytes", estimate.peak_bytes).integer("estimated_sent_bytes", estimate.sent_bytes);
    lines +=
        line.number("estimated_bubble", estimate.bubble).number("estimated_step_seconds", estimate.step_seconds).line();
  }
  return lines;
}

std::string table(const dist::LayoutReport& report, const Settings& settings, const std::string& shared_flags,
                  const dist::Hardware& hardware) {
  std::string page = text(
      "Estimates for one step on the busiest rank, not measurements. They assume {:g} TFLOP/s, {:g} GB/s of memory,\n"
      "and {} ranks a host with {:g} GB/s between them and {:g} GB/s to other hosts.\n\n"
      "memory GB   sent GB  bubble    step ms  flags\n",
      hardware.flops / tera, hardware.memory_bandwidth / giga, hardware.ranks_per_host, hardware.host_bandwidth / giga,
      hardware.network_bandwidth / giga);
  for (const dist::LayoutEstimate& estimate : report.layouts) {
    page += text("{:>9.3f}{:>10.3f}{:>7.0f}%{:>11.1f}  {}\n", static_cast<double>(estimate.peak_bytes) / giga,
                 static_cast<double>(estimate.sent_bytes) / giga, estimate.bubble * 100, estimate.step_seconds * 1e3,
                 layout_flags(estimate.layout, settings));
  }
  if (const std::optional<int64_t> tokens = workload_of(settings).tokens_per_sample(settings)) {
    page += text("\nThe samples have {} tokens each; --seq-len changes that.", *tokens);
  }
  page += "\nAdd a row's flags to: tessera train " + shared_flags + "\n";
  for (const std::string& note : report.notes) page += "Left out: " + note + "\n";
  return page;
}

}  // namespace

void run_plan(const Arguments& arguments) {
  const Settings settings = resolve_settings(arguments.flags);
  const dist::PlannerOptions options = planner_options(settings);
  const dist::LayoutReport report = dist::plan_layouts(training_job(settings), options);
  const std::string shared_flags = job_flags(settings, arguments.flags);
  std::cout << (settings.json ? json_lines(report, settings, shared_flags)
                              : table(report, settings, shared_flags, options.hardware));
}

}  // namespace tessera::cli
