#include "tools/cli/commands/memory_check.h"

#include <sys/sysinfo.h>

#include <algorithm>

#include "autograd/modes.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "distributed/expert_parallel/distribute_experts.h"
#include "distributed/launch/launcher.h"
#include "distributed/pipeline/stages.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/workload.h"
#include "tools/trainer/forward.h"

namespace tessera::cli {
namespace {

constexpr double gigabyte = 1e9;

double machine_bytes() {
  struct sysinfo machine{};
  sysinfo(&machine);
  return (static_cast<double>(machine.totalram) + static_cast<double>(machine.totalswap)) * machine.mem_unit;
}

double count_elements(const std::vector<Tensor>& parameters, bool only_trained) {
  double count = 0;
  for (const Tensor& parameter : parameters) {
    if (!only_trained || parameter.requires_grad()) count += static_cast<double>(parameter.numel());
  }
  return count;
}

/// The bytes that a forward pass saves for backward.
double activation_bytes(nn::Module& model, const Settings& settings, int64_t samples) {
  if (settings.trainer.recompute) detail::recompute_layers(model);
  const DType dtype = detail::dtype_of(precision_named(settings.precision));
  const AutocastGuard autocast(dtype);
  // BatchNorm refuses a single value.
  const data::Batch batch =
      workload_of(settings).meta_batch(settings, std::max<int64_t>(samples, 2), detail::compute_type(dtype));
  Tensor output = forward(model, settings, batch);
  const int64_t held = memory_stats(Device::meta()).allocated_bytes;
  output = {};
  const auto bytes = static_cast<double>(held - memory_stats(Device::meta()).allocated_bytes);
  return bytes * static_cast<double>(samples) / static_cast<double>(batch.size());
}

}  // namespace

std::optional<std::string> memory_problem(nn::Module& model, const Settings& settings) {
  if (settings.device != "cpu") return {};
  const dist::MeshOptions mesh = mesh_shape(settings);
  // A launcher may have put every other rank on another machine.
  const bool is_launched = detail::detect_launcher(detail::current_environment).has_value();
  const double share = is_launched ? 1.0 / static_cast<double>(detail::rank_count(mesh)) : 1;
  const double available = machine_bytes();

  const int moments = settings.optimizer.starts_with("adam") ? 2 : 0;
  const int bytes = settings.precision == "fp64" ? 8 : 4;
  const int weight_bytes = trainer_options(settings).half_weights ? 2 : bytes;
  const auto state_bytes = [&](const std::vector<Tensor>& tensors, int holders) {
    const auto copies_below = [&](int64_t zero_stage) { return settings.layout.zero < zero_stage ? holders : 1; };
    return count_elements(tensors, false) * weight_bytes * copies_below(3) +
           count_elements(tensors, true) * bytes * (copies_below(2) + moments * copies_below(1));
  };
  const int peers = detail::gradient_peer_count(mesh);
  const std::vector<Tensor> experts = detail::expert_parameters(model);
  const double saved_by_expert_ranks = state_bytes(experts, peers) - state_bytes(experts, peers / mesh.expert);
  const double state = share * (state_bytes(model.parameters(), peers) - saved_by_expert_ranks);
  if (state > available) {
    return detail::text(
        "--model {} has {:.0f} parameters here, so training it takes at least {:.1f} GB, and this machine has {:.1f} "
        "GB; choose a smaller model, or shard it over several machines with --zero 3",
        settings.model, count_elements(model.parameters(), false), state / gigabyte, available / gigabyte);
  }

  // Without --micro-batch-size, a pipeline chooses its own.
  if (mesh.pipeline > 1 && !settings.trainer.micro_batch_size) return {};
  const int64_t own_samples = settings.batch_size / detail::sample_rank_count(mesh);
  const int64_t samples = std::min(own_samples, settings.trainer.micro_batch_size.value_or(own_samples));
  // Graph mode fuses some activations away, but never half of them.
  const double total = state + share * detail::sample_rank_count(mesh) * activation_bytes(model, settings, samples) / 2;
  if (total <= available) return {};
  return detail::text(
      "training --model {} on {} {} at a time takes at least {:.1f} GB, and this machine has {:.1f} GB; give a "
      "{}",
      settings.model, samples, workload_of(settings).unit, total / gigabyte, available / gigabyte,
      samples > 1 ? "smaller --batch-size or --micro-batch-size" : "smaller sample, or --recompute");
}

std::optional<int64_t> fitting_micro_batch_size(nn::Module& model, const Settings& settings) {
  const dist::MeshOptions mesh = mesh_shape(settings);
  const int64_t share = settings.batch_size / detail::sample_rank_count(mesh);
  const int64_t usual = std::max<int64_t>(1, share / mesh.pipeline);
  if (share == 1) return {};
  const double limit = (settings.device == "cpu" ? 2 : 8) * gigabyte;
  const double fitting = limit / std::max(1.0, activation_bytes(model, settings, 1) / mesh.context);
  if (fitting >= static_cast<double>(usual)) return {};
  // The interleaved schedule needs as many micro-batches as stages, or a multiple.
  const int64_t divided = share % mesh.pipeline == 0 ? usual : share;
  int64_t size = std::max<int64_t>(1, static_cast<int64_t>(fitting));
  while (divided % size != 0) --size;
  return size;
}

}  // namespace tessera::cli
