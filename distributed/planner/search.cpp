// Ranks every layout by its rough cost, and traces them in that order until enough are found that fit.

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include "core/dispatch/context.h"
#include "core/errors/require.h"
#include "distributed/collectives/group_access.h"
#include "distributed/context_parallel/context_pass.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/planner.h"
#include "distributed/planner/trace.h"

namespace tessera::dist {

using namespace detail;

namespace {

constexpr int most_ranks = 1 << 16;
constexpr int64_t most_samples = int64_t{1} << 30;

void require_count(std::string_view name, int64_t value, int64_t most) {
  if (value < 1 || value > most) fail<InputError>("planner: {} is {}; it must be from 1 to {}", name, value, most);
}

void check_job(const TrainingJob& job, const Hardware& hardware) {
  if (!job.make_model || !job.loss) fail("planner: the job needs both make_model and loss");
  if (job.sample.size() < 1) fail("planner: the job's sample batch is empty; give it at least one sample");
  require_count("the batch size", job.batch_size, most_samples);
  require_count("ranks_per_host", hardware.ranks_per_host, most_ranks);
  require_positive("planner", "flops", hardware.flops);
  require_positive("planner", "memory_bandwidth", hardware.memory_bandwidth);
  require_positive("planner", "launch_seconds", hardware.launch_seconds);
  require_positive("planner", "host_bandwidth", hardware.host_bandwidth);
  require_positive("planner", "network_bandwidth", hardware.network_bandwidth);
}

/// Those that divide a data rank's share, smallest first: the share and its halves, and the powers of two.
std::vector<int64_t> micro_batch_sizes(const TrainingJob& job, int data_ranks) {
  if (job.batch_size % data_ranks != 0) return {};
  const int64_t share = job.batch_size / data_ranks;
  if (const auto given = job.pass.micro_batch_size)
    return share % *given == 0 ? std::vector{*given} : std::vector<int64_t>();
  std::vector<int64_t> sizes;
  for (int64_t power = 1; share % power == 0; power *= 2) sizes.insert(sizes.end(), {power, share / power});
  std::sort(sizes.begin(), sizes.end());
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

struct Candidate {
  Layout layout;
  RoughCost cost;
  Profile* profile;
};

class Search {
 public:
  Search(const TrainingJob& job, const PlannerOptions& options) : job_(job), options_(options) {}

  LayoutReport run() {
    for (int tensor = 1; tensor <= std::min(options_.ranks, options_.hardware.ranks_per_host); ++tensor) {
      if (options_.ranks % tensor == 0) add_profiled_sizes(tensor, 1);
    }
    add_context_sizes(/*spans_hosts=*/false);
    trace_fastest();
    // All-to-alls over the network are slow, and every size takes time to profile.
    if (report_.layouts.empty() && add_context_sizes(/*spans_hosts=*/true)) trace_fastest();
    if (candidates_.empty()) {
      fail<InputError>("planner: no layout of {} ranks divides both the model and a batch of {}{}", options_.ranks,
                       job_.batch_size,
                       job_.pass.micro_batch_size ? text(" in micro-batches of {}", *job_.pass.micro_batch_size) : "");
    }
    if (report_.layouts.empty()) trace_smallest();
    return std::move(report_);
  }

 private:
  /// These two sizes change what a segment costs, so each pair has profiles of its own.
  void add_profiled_sizes(int tensor, int context) {
    const MeshOptions mesh{.tensor = tensor, .context = context};
    try {
      Profile& plain = profiles_.try_emplace(tensor, job_, options_.hardware, tensor).first->second;
      add_meshes({.mesh = mesh}, plain.variant(context, false));
      if (plain.segmented() != nullptr) add_meshes({.mesh = mesh, .recompute = true}, plain.variant(context, true));
    } catch (const InputError& refusal) {
      if (tensor == 1 && context == 1) throw;
      if (context == 1) report_.notes.push_back(text("tensor size {}: {}", tensor, refusal.what()));
      if (tensor == 1) report_.notes.push_back(text("context size {}: {}", context, refusal.what()));
    }
  }

  /// Returns whether it found more candidates.
  bool add_context_sizes(bool spans_hosts) {
    if (!has_sequence_inputs(profiles_.at(1).model(), job_.parallel.context)) return false;
    const size_t before = candidates_.size();
    for (const int tensor : std::views::keys(profiles_)) {
      for (int context = 2; tensor * context <= options_.ranks; ++context) {
        const int ranks = tensor * context;
        if (options_.ranks % ranks == 0 && (ranks > options_.hardware.ranks_per_host) == spans_hosts)
          add_profiled_sizes(tensor, context);
      }
    }
    return candidates_.size() > before;
  }

  void add_meshes(Layout layout, Profile& profile) {
    MeshOptions& mesh = layout.mesh;
    const int rest = options_.ranks / (mesh.tensor * mesh.context);
    for (mesh.pipeline = 1; mesh.pipeline <= std::min<int64_t>(rest, std::ssize(profile.state())); ++mesh.pipeline) {
      if (rest % mesh.pipeline != 0) continue;
      mesh.data = rest / mesh.pipeline;
      add_expert_sizes(layout, profile);
    }
  }

  void add_expert_sizes(Layout layout, Profile& profile) {
    const int most = std::gcd(gradient_peer_count(layout.mesh), profile.most_expert_ranks());
    for (layout.mesh.expert = 1; layout.mesh.expert <= most; ++layout.mesh.expert) {
      if (most % layout.mesh.expert == 0) add_micro_batch_sizes(layout, profile);
    }
  }

  /// Once there are fewer micro-batches than stages, larger ones save no memory, and after they have stopped saving
  /// time they only lose more. The search ends there, because the largest take longest to profile.
  void add_micro_batch_sizes(Layout layout, Profile& profile) {
    const auto first = std::ssize(candidates_);
    std::map<std::pair<PipelineSchedule, int>, double> fastest;
    for (const int64_t size : micro_batch_sizes(job_, sample_rank_count(layout.mesh))) {
      // Data ranks could then share the micro-batch in place of the context ranks, with less memory and traffic.
      if (layout.mesh.context > 1 && size % layout.mesh.context == 0 && !job_.pass.micro_batch_size) continue;
      layout.micro_batch_size = size;
      const auto added = std::ssize(candidates_);
      for (const ScheduleTraits& schedule : pipeline_schedules()) {
        layout.schedule = schedule.kind;
        if (is_worth_trying(layout)) add_zero_stages(layout, profile);
      }
      bool saves_time = false;
      for (const Candidate& each : std::span(candidates_).subspan(added)) {
        const auto [known, is_new] =
            fastest.try_emplace({each.layout.schedule, each.layout.zero_stage}, each.cost.step_seconds);
        saves_time = saves_time || is_new || each.cost.step_seconds < known->second;
        known->second = std::min(known->second, each.cost.step_seconds);
      }
      // Of equally fast candidates, the one with the larger micro-batch comes first.
      std::rotate(candidates_.begin() + first, candidates_.begin() + added, candidates_.end());
      if (!saves_time && BatchSplit(job_, layout).micro_batches < layout.mesh.pipeline) return;
    }
  }

  bool is_worth_trying(const Layout& layout) const {
    const int stages = layout.mesh.pipeline;
    if (stages == 1) return layout.schedule == Layout().schedule;
    // Such a schedule is never faster than 1F1B, and needs more memory.
    if (traits_of(layout.schedule).keeps_all_activations) return false;
    // A chunk that recomputes does not split its backward passes, which is what such a schedule is for.
    if (traits_of(layout.schedule).splits_backward && layout.recompute) return false;
    return !traits_of(layout.schedule).interleaves() || BatchSplit(job_, layout).micro_batches % stages == 0;
  }

  void add_zero_stages(Layout layout, Profile& profile) {
    try {
      const std::vector<int> stages = gradient_peer_count(layout.mesh) > 1 ? std::vector{0, 1, 2, 3} : std::vector{0};
      std::vector<RoughCost> costs = rough_costs(job_, layout, stages, options_.hardware, profile);
      for (const int stage : stages) {
        layout.zero_stage = stage;
        candidates_.push_back({layout, std::move(costs[stage]), &profile});
      }
    } catch (const InputError&) {
      return;  // The model has too few layers for these stages, or the ZeRO group does not divide these data ranks.
    }
  }

  void trace_fastest() {
    std::stable_sort(candidates_.begin(), candidates_.end(),
                     [](const Candidate& a, const Candidate& b) { return a.cost.step_seconds < b.cost.step_seconds; });
    // For each mesh and ZeRO stage: what tracing has found beyond the rough peak. Infinite once it is listed.
    std::map<std::pair<std::string, int>, double> surcharges;
    for (const Candidate& candidate : candidates_) {
      const Layout& layout = candidate.layout;
      double& surcharge = surcharges[{describe_sizes(layout.mesh), layout.zero_stage}];
      if (candidate.cost.peak_bytes() + surcharge > static_cast<double>(options_.memory_bytes)) continue;
      const LayoutEstimate estimate = trace_layout(job_, layout, candidate.cost, *candidate.profile);
      surcharge = static_cast<double>(estimate.peak_bytes) - candidate.cost.peak_bytes();
      if (estimate.peak_bytes < smallest_.peak_bytes) smallest_ = estimate;
      if (estimate.peak_bytes > options_.memory_bytes) continue;
      surcharge = std::numeric_limits<double>::infinity();
      report_.layouts.push_back(estimate);
      if (std::ssize(report_.layouts) == options_.max_layouts) return;
    }
  }

  /// The rough costs say that nothing fits. They may be too high, so the smallest layouts are traced too.
  void trace_smallest() {
    constexpr int64_t chances = 8;
    const auto last = candidates_.begin() + std::min(chances, std::ssize(candidates_));
    std::partial_sort(candidates_.begin(), last, candidates_.end(),
                      [](const Candidate& a, const Candidate& b) { return a.cost.peak_bytes() < b.cost.peak_bytes(); });
    std::for_each(candidates_.begin(), last, [&](const Candidate& candidate) {
      const LayoutEstimate estimate = trace_layout(job_, candidate.layout, candidate.cost, *candidate.profile);
      if (estimate.peak_bytes < smallest_.peak_bytes) smallest_ = estimate;
    });
    if (smallest_.peak_bytes > options_.memory_bytes) {
      constexpr double gigabyte = 1e9;
      fail<InputError>("planner: no layout of {} ranks fits in {:.4g} GB a rank; the smallest found needs {:.4g} GB",
                       options_.ranks, static_cast<double>(options_.memory_bytes) / gigabyte,
                       static_cast<double>(smallest_.peak_bytes) / gigabyte);
    }
    report_.layouts.push_back(smallest_);
  }

  const TrainingJob& job_;
  const PlannerOptions& options_;
  std::map<int, Profile> profiles_;  ///< For each tensor size that can split the model.
  std::vector<Candidate> candidates_;
  LayoutEstimate smallest_{.peak_bytes = std::numeric_limits<int64_t>::max()};
  LayoutReport report_;
};

}  // namespace

// Both work in a context of their own, which leaves the caller's generator, modes and memory counts alone.

LayoutReport plan_layouts(const TrainingJob& job, const PlannerOptions& options) {
  check_job(job, options.hardware);
  require_count("the number of ranks", options.ranks, most_ranks);
  require_count("the micro-batch size", job.pass.micro_batch_size.value_or(1), most_samples);
  require_count("memory_bytes", options.memory_bytes, std::numeric_limits<int64_t>::max());
  require_count("max_layouts", options.max_layouts, std::numeric_limits<int>::max());
  Context own;
  const ContextGuard bound(own);
  return Search(job, options).run();
}

LayoutEstimate estimate_layout(const TrainingJob& job, const Layout& layout, const Hardware& hardware) {
  check_job(job, hardware);
  const MeshOptions& mesh = layout.mesh;
  int64_t ranks = 1;
  for (const AxisTraits& row : mesh_axes) {
    require_count("an axis of the mesh", mesh.*row.size, most_ranks);
    require_count("the number of ranks", ranks *= mesh.*row.size, most_ranks);
  }
  require_count("the micro-batch size", layout.micro_batch_size, most_samples);
  Context own;
  const ContextGuard bound(own);
  // The costs assume an expert size that the mesh accepts.
  const Mesh checked(simulated_world(0, static_cast<int>(ranks)), mesh);
  Profile plain(job, hardware, mesh.tensor);
  Profile& profile = plain.variant(mesh.context, layout.recompute);
  return trace_layout(job, layout, rough_costs(job, layout, {layout.zero_stage}, hardware, profile)[0], profile);
}

}  // namespace tessera::dist
