#include "tools/cli/commands/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/launch/launcher.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/tensor_parallel/partition.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/workload.h"

namespace tessera::cli {
namespace {

using detail::Axis;
using detail::AxisTraits;
using detail::fail;
using detail::inferred_axis;
using detail::mesh_axes;
using detail::text;

constexpr int64_t most_ranks = 1 << 20;

std::optional<detail::Launcher> launcher() { return detail::detect_launcher(detail::current_environment); }

/// The product of the given sizes, without the inferred axis. It saturates, so that many axes cannot overflow it.
int64_t ranks_without_inferred(const LayoutSettings& layout) {
  int64_t ranks = 1;
  for (const AxisTraits& row : mesh_axes) {
    if (row.axis != inferred_axis) ranks = std::min(ranks * *layout.sizes[row.axis], most_ranks * most_ranks);
  }
  return ranks;
}

/// The number of ranks that the flags ask for.
int64_t requested_ranks(const LayoutSettings& layout) {
  // By default there are just enough data ranks to hold one copy of the experts.
  const int64_t experts = layout.expert.value_or(1);
  const int64_t fewest = experts / std::gcd(experts, *layout.sizes[Axis::context]);
  return layout.ranks.value_or(layout.sizes[inferred_axis].value_or(fewest) * ranks_without_inferred(layout));
}

/// As in "--tp 2 times --pp 3", for the axes whose sizes are set.
std::string product_of_flags(const LayoutSettings& layout) {
  std::vector<std::string> flags;
  for (const AxisTraits& row : mesh_axes) {
    const auto size = layout.sizes[row.axis];
    if (size && row.is_listed(*size)) flags.push_back(text("--{} {}", row.flag, *size));
  }
  return fmt::to_string(fmt::join(flags, " times "));
}

/// The sizes of a mesh of `ranks` ranks, unchecked.
dist::MeshOptions sizes_for(const LayoutSettings& layout, int64_t ranks) {
  const int64_t inferred = std::max<int64_t>(1, ranks / ranks_without_inferred(layout));
  dist::MeshOptions sizes{.expert = static_cast<int>(layout.expert.value_or(1))};
  for (const AxisTraits& row : mesh_axes) sizes.*row.size = static_cast<int>(layout.sizes[row.axis].value_or(inferred));
  return sizes;
}

/// Whether `mesh_shape` accepts the sizes.
bool multiplies_out(const LayoutSettings& layout) {
  const auto started = launcher();
  const int64_t ranks = started ? started->size : requested_ranks(layout);
  const int64_t others = ranks_without_inferred(layout);
  return layout.ranks.value_or(ranks) == ranks &&
         layout.sizes[inferred_axis].value_or(ranks / others) * others == ranks;
}

const detail::ScheduleTraits& schedule_of(const LayoutSettings& layout) {
  // The option takes only these names.
  return *std::ranges::find(detail::pipeline_schedules(), layout.pp_schedule, &detail::ScheduleTraits::name);
}

std::vector<int64_t> stage_layers(const std::vector<std::string>& words) {
  std::vector<int64_t> counts;
  for (const std::string& word : words) {
    for (const std::string& part : split(word, ',')) {
      if (canonical(part).empty()) continue;
      const double count = parse_number(part).value_or(-1);
      if (count < 0 || count > 1e6 || count != std::floor(count)) {
        fail<InputError>("--pp-layers: '{}' is not a number of layers; list one for each stage, as in 1,1,2,2", part);
      }
      counts.push_back(static_cast<int64_t>(count));
    }
  }
  return counts;
}

dist::PipelineOptions pipeline_options(const LayoutSettings& layout) {
  dist::PipelineOptions options;
  if (!layout.has(Axis::pipeline)) return options;
  options.layers = stage_layers(layout.pp_layers);
  options.schedule = schedule_of(layout).kind;
  if (interleaves_chunks(layout)) options.chunks = static_cast<int>(layout.pp_chunks);
  return options;
}

dist::RunOptions run_options(const LayoutSettings& layout, Device device) {
  dist::RunOptions options = layout.run;
  options.device = device.type();
  if (layout.backend == "threads") options.backend = dist::Backend::threads;
  if (layout.backend == "mpi") options.backend = dist::Backend::mpi;
  if (layout.backend == "nccl") options.backend = dist::Backend::nccl;
  return options;
}

/// The library would refuse these too, but the lengths only at the first batch.
void check_context_ranks(const Settings& settings, int ranks) {
  if (ranks == 1) return;
  const Workload& workload = workload_of(settings);
  const std::optional<int64_t> tokens = workload.tokens_per_sample(settings);
  if (!tokens)
    fail<InputError>("--cp {} splits sequences of tokens, which {} do not take; use --dp", ranks, workload.kind);
  if (*tokens % ranks == 0 && *tokens / ranks >= 2) return;
  fail<InputError>("--cp {} cannot split --seq-len {} into equal parts of 2 or more tokens; use --seq-len {}{}", ranks,
                   *tokens, std::max<int64_t>(*tokens / ranks, 2) * ranks,
                   settings.resume ? " in a new run, or another --cp" : "");
}

}  // namespace

dist::MeshOptions mesh_shape(const Settings& settings) {
  const LayoutSettings& layout = settings.layout;
  int64_t ranks = requested_ranks(layout);
  std::string source = text("--ranks {}", ranks);
  if (const auto started = launcher()) {
    source = text("the {} ranks that {} started", started->size, detail::name_of(started->kind));
    if (layout.ranks.value_or(started->size) != started->size) {
      fail<InputError>("--ranks: {} is not {}; leave it out, or make them agree", ranks, source);
    }
    ranks = started->size;
  }
  const int64_t others = ranks_without_inferred(layout);
  if (const auto given = layout.sizes[inferred_axis]; given && *given * others != ranks) {
    fail<InputError>("{} is {}, not {}; leave one out, or make them agree", product_of_flags(layout), *given * others,
                     source);
  }
  if (ranks % others != 0) {
    fail<InputError>("{} does not divide {}; use a multiple of {}", product_of_flags(layout), source, others);
  }
  if (ranks > most_ranks) fail<InputError>("the layout has {} ranks; the most is {}", ranks, most_ranks);
  const dist::MeshOptions sizes = sizes_for(layout, ranks);
  if (const int peers = detail::gradient_peer_count(sizes); peers % sizes.expert != 0) {
    fail<InputError>("--ep: {} does not divide --dp times --cp, which is {} with {}; use {}", sizes.expert, peers,
                     source, detail::rank_counts_dividing(peers));
  }
  return sizes;
}

int64_t data_ranks(const LayoutSettings& layout) {
  return detail::sample_rank_count(sizes_for(layout, layout.ranks.value_or(1)));
}

bool interleaves_chunks(const LayoutSettings& layout) {
  return layout.has(Axis::pipeline) && schedule_of(layout).interleaves();
}

void warn_about_schedule(const Settings& settings) {
  const LayoutSettings& layout = settings.layout;
  if (!settings.trainer.recompute || !layout.has(Axis::pipeline) || !schedule_of(layout).splits_backward) return;
  warn(text("--pp-schedule {} cannot split backward passes with --recompute; use interleaved to shorten the bubble",
            layout.pp_schedule));
}

void fit_layout(Settings& settings, const Values& flags, const LayoutSettings& before) {
  LayoutSettings& layout = settings.layout;
  // The old --ep must not add ranks, and stays only if it suits those that there are.
  const std::optional<int64_t> old_expert = flags.contains("ep") ? std::nullopt : std::exchange(layout.expert, {});
  const auto yields = [&](std::string_view name) {
    return !flags.contains(std::string(name)) && !multiplies_out(layout);
  };
  if (yields(detail::traits_of(inferred_axis).flag)) layout.sizes[inferred_axis].reset();
  if (yields("ranks")) layout.ranks.reset();
  for (const AxisTraits& row : std::views::reverse(mesh_axes)) {
    if (row.axis != inferred_axis && yields(row.flag)) layout.sizes[row.axis] = 1;
  }

  const int peers = detail::gradient_peer_count(mesh_shape(settings));
  if (old_expert && peers % *old_expert == 0) layout.expert = old_expert;
  if (!flags.contains("zero-group") && layout.zero_group > 0 && peers % layout.zero_group != 0) layout.zero_group = 0;
  const auto chunks = [](const LayoutSettings& of) {
    return *of.sizes[Axis::pipeline] *
           (schedule_of(of).interleaves() ? of.pp_chunks : schedule_of(of).chunks_per_stage);
  };
  if (!flags.contains("pp-layers") && layout.pp_layers == before.pp_layers && chunks(layout) != chunks(before))
    layout.pp_layers.clear();
  const bool is_unavailable =
      layout.backend == "mpi" ? !launcher() : layout.backend == "nccl" && canonical(settings.device) == "cpu";
  if (!flags.contains("backend") && is_unavailable) layout.backend.clear();
}

data::Shard shard_of(const dist::Mesh& mesh) {
  const dist::ProcessGroup& samples = detail::groups_of(mesh).samples;
  return {samples.rank(), samples.size()};
}

bool is_first_process() { return launcher().value_or(detail::Launcher{}).rank == 0; }

dist::ParallelOptions parallel_options(const Settings& settings) {
  const LayoutSettings& layout = settings.layout;
  dist::ParallelOptions options = layout.parallel;
  options.zero_stage = static_cast<int>(layout.zero);
  options.zero_group = static_cast<int>(layout.zero_group);
  options.sequence_parallel = options.sequence_parallel && layout.has(Axis::tensor);
  options.pipeline = pipeline_options(layout);
  return options;
}

void rehearse_layout(nn::Module& model, const Settings& settings) {
  const dist::MeshOptions shape = mesh_shape(settings);
  const auto ranks = static_cast<int>(detail::rank_count(shape));
  check_context_ranks(settings, shape.context);
  const Device device(settings.device);
  const int gpus = device.is_cuda() ? device_count(DeviceType::cuda) : 0;
  detail::plan_job(ranks, run_options(settings.layout, device), launcher(), gpus);
  const dist::World world = detail::simulated_world(0, ranks);
  static_cast<void>(dist::parallelize(model, dist::Mesh(world, shape), parallel_options(settings)));
}

void on_each_rank(const Settings& settings, Device device, const std::function<void(const dist::Mesh&, Device)>& work) {
  const dist::MeshOptions shape = mesh_shape(settings);
  const auto ranks = static_cast<int>(detail::rank_count(shape));
  if (ranks == 1 && settings.layout.zero == 0 && !settings.layout.parallel.offload) {
    // An empty mesh stands for the default device.
    const detail::ScopedValue chosen(detail::context().default_device, device);
    start_rank(settings);
    work({}, device);
    return;
  }
  if (device.is_cuda() && device.index() != 0) {
    fail<InputError>("--device: ranks take the GPUs in order, so {} cannot be named; set CUDA_VISIBLE_DEVICES", device);
  }
  dist::run(
      ranks,
      [&](dist::World& world) {
        start_rank(settings);
        work(dist::Mesh(world, shape), world.device());
      },
      run_options(settings.layout, device));
}

}  // namespace tessera::cli
