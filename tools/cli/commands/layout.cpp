#include "tools/cli/commands/layout.h"

#include <algorithm>
#include <cmath>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/launch/launcher.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/weights.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

constexpr int64_t most_ranks = 1 << 20;

std::optional<detail::Launcher> launcher() { return detail::detect_launcher(detail::current_environment); }

int rank_count(const dist::MeshOptions& shape) { return shape.data * shape.tensor * shape.pipeline; }

/// Whether `mesh_shape` accepts the sizes.
bool multiplies_out(const LayoutSettings& layout) {
  const int64_t model_ranks = layout.tp * layout.pp;
  const int64_t asked = layout.ranks.value_or(layout.dp.value_or(1) * model_ranks);
  const auto started = launcher();
  const int64_t ranks = started ? started->size : asked;
  return layout.ranks.value_or(ranks) == ranks && layout.dp.value_or(ranks / model_ranks) * model_ranks == ranks;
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
  if (layout.pp == 1) return options;
  options.layers = stage_layers(layout.pp_layers);
  if (layout.pp_schedule == "gpipe") options.schedule = dist::PipelineSchedule::gpipe;
  if (layout.pp_schedule == "interleaved") {
    options.schedule = dist::PipelineSchedule::interleaved;
    options.chunks = static_cast<int>(layout.pp_chunks);
  }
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

}  // namespace

dist::MeshOptions mesh_shape(const Settings& settings) {
  const LayoutSettings& layout = settings.layout;
  const int64_t model_ranks = layout.tp * layout.pp;
  int64_t ranks = layout.ranks.value_or(layout.dp.value_or(1) * model_ranks);
  std::string source = text("--ranks {}", ranks);
  if (const auto started = launcher()) {
    source = text("the {} ranks that {} started", started->size, detail::name_of(started->kind));
    if (layout.ranks.value_or(started->size) != started->size) {
      fail<InputError>("--ranks: {} is not {}; leave it out, or make them agree", ranks, source);
    }
    ranks = started->size;
  }
  if (layout.dp && *layout.dp * model_ranks != ranks) {
    fail<InputError>("--dp {} times --tp {} times --pp {} is {}, not {}; leave one out, or make them agree", *layout.dp,
                     layout.tp, layout.pp, *layout.dp * model_ranks, source);
  }
  if (ranks % model_ranks != 0) {
    fail<InputError>("--tp {} times --pp {} does not divide {}; use a multiple of {}", layout.tp, layout.pp, source,
                     model_ranks);
  }
  if (ranks > most_ranks) fail<InputError>("the layout has {} ranks; the most is {}", ranks, most_ranks);
  return {.data = static_cast<int>(ranks / model_ranks),
          .tensor = static_cast<int>(layout.tp),
          .pipeline = static_cast<int>(layout.pp)};
}

int64_t data_ranks(const LayoutSettings& layout) {
  return layout.dp.value_or(std::max<int64_t>(1, layout.ranks.value_or(1) / (layout.tp * layout.pp)));
}

void fit_layout(Settings& settings, const Values& flags, const LayoutSettings& before) {
  LayoutSettings& layout = settings.layout;
  const auto yields = [&](const char* name) { return !flags.contains(name) && !multiplies_out(layout); };
  if (yields("dp")) layout.dp.reset();
  if (yields("ranks")) layout.ranks.reset();
  if (yields("pp")) layout.pp = 1;
  if (yields("tp")) layout.tp = 1;

  const int data = mesh_shape(settings).data;
  if (!flags.contains("zero-group") && layout.zero_group > 0 && data % layout.zero_group != 0) layout.zero_group = 0;
  const auto chunks = [](const LayoutSettings& of) {
    return of.pp * (of.pp_schedule == "interleaved" ? of.pp_chunks : 1);
  };
  if (!flags.contains("pp-layers") && layout.pp_layers == before.pp_layers && chunks(layout) != chunks(before))
    layout.pp_layers.clear();
  const bool is_unavailable =
      layout.backend == "mpi" ? !launcher() : layout.backend == "nccl" && canonical(settings.device) == "cpu";
  if (!flags.contains("backend") && is_unavailable) layout.backend.clear();
}

bool is_first_process() { return launcher().value_or(detail::Launcher{}).rank == 0; }

dist::ParallelOptions parallel_options(const Settings& settings) {
  const LayoutSettings& layout = settings.layout;
  dist::ParallelOptions options = layout.parallel;
  options.zero_stage = static_cast<int>(layout.zero);
  options.zero_group = static_cast<int>(layout.zero_group);
  options.sequence_parallel = options.sequence_parallel && layout.tp > 1;
  options.pipeline = pipeline_options(layout);
  return options;
}

void rehearse_layout(const Settings& settings) {
  const dist::MeshOptions shape = mesh_shape(settings);
  if (shape.pipeline > 1 && settings.tta != "none") {
    fail<InputError>("--tta: {} cannot run through a pipeline; give --tta none, or leave --pp out", settings.tta);
  }
  const Device device(settings.device);
  const int gpus = device.is_cuda() ? device_count(DeviceType::cuda) : 0;
  detail::plan_job(rank_count(shape), run_options(settings.layout, device), launcher(), gpus);
  const std::unique_ptr<nn::Module> model = build_model(settings, Device::meta());
  const dist::World world = detail::simulated_world(0, rank_count(shape));
  static_cast<void>(dist::parallelize(*model, dist::Mesh(world, shape), parallel_options(settings)));
}

void on_each_rank(const Settings& settings, Device device, const std::function<void(const dist::Mesh&, Device)>& work) {
  const dist::MeshOptions shape = mesh_shape(settings);
  if (rank_count(shape) == 1 && settings.layout.zero == 0 && !settings.layout.parallel.offload) {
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
      rank_count(shape),
      [&](dist::World& world) {
        start_rank(settings);
        work(dist::Mesh(world, shape), world.device());
      },
      run_options(settings.layout, device));
}

}  // namespace tessera::cli
