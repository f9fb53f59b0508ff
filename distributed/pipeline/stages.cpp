#include "distributed/pipeline/stages.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "core/errors/fail.h"
#include "distributed/pipeline/schedule.h"
#include "nn/lora/adapter.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

int chunks_per_stage(const dist::PipelineOptions& options) {
  const ScheduleTraits& schedule = traits_of(options.schedule);
  if (options.chunks < 0) fail<InputError>("pipeline: chunks is {}; it cannot be negative", options.chunks);
  if (options.chunks > 0 && options.chunks != schedule.chunks_per_stage && !schedule.interleaves()) {
    if (schedule.folds) {
      fail<InputError>("pipeline: chunks is {}, but the {} schedule has {} on each stage; leave it unset",
                       options.chunks, schedule.name, schedule.chunks_per_stage);
    }
    fail<InputError>("pipeline: {} chunks on each stage need the {} schedule", options.chunks,
                     schedule_names(" or ", /*only_interleaving=*/true));
  }
  return options.chunks > 0 ? options.chunks : schedule.chunks_per_stage;
}

void check_given_split(const std::vector<int64_t>& counts, int64_t layers, int stages, int per_stage) {
  if (const int64_t chunks = int64_t{stages} * per_stage; std::ssize(counts) != chunks) {
    fail<InputError>("pipeline: the split lists {} layer counts; {} stages with {} chunk{} each need {}", counts.size(),
                     stages, per_stage, per_stage == 1 ? "" : "s", chunks);
  }
  int64_t total = 0;
  for (const int64_t count : counts) {
    if (count < 0 || count > layers) {
      fail<InputError>("pipeline: the split gives a chunk {} layers; the model has {}", count, layers);
    }
    total += count;
  }
  if (total != layers) fail<InputError>("pipeline: the split adds up to {} layers; the model has {}", total, layers);
}

}  // namespace

std::vector<int64_t> balance_layers(int64_t layers, int stages, int chunks_per_stage, dist::PipelineSchedule kind) {
  const ScheduleTraits& schedule = traits_of(kind);
  const int64_t chunks = int64_t{stages} * chunks_per_stage;
  if (layers < chunks) {
    fail<InputError>("pipeline: {} layers cannot fill {} stages with {} chunk{} each; use at most {} chunks in all",
                     layers, stages, chunks_per_stage, chunks_per_stage == 1 ? "" : "s", layers);
  }
  // A deep pipeline that would split evenly gives fewer layers to its last stage, which also runs the head and the
  // loss. Where backward is split, every stage holds as many micro-batches, so a larger stage would raise the peak.
  constexpr int many_stages = 4;
  constexpr int many_layers = 8;
  const bool spares_last = !schedule.splits_backward && chunks_per_stage == 1 && stages >= many_stages &&
                           layers >= many_layers && layers % stages == 0;
  const int64_t surplus = spares_last ? std::min(chunks - 1, layers / chunks) : 0;

  std::vector<int64_t> counts(chunks, (layers + surplus) / chunks);
  std::for_each(counts.end() - (layers + surplus) % chunks, counts.end(), [](int64_t& count) { ++count; });
  counts.back() -= surplus;
  // The first stage of a V has both the embedding and the head, so it is the last to take any of the remainder.
  if (schedule.folds) std::reverse(counts.begin() + stages, counts.end());
  return counts;
}

std::vector<size_t> chunk_bounds(const std::vector<nn::Segment>& segments, int stages,
                                 const dist::PipelineOptions& options) {
  std::vector<size_t> layers;
  for (size_t index = 0; index < segments.size(); ++index) {
    if (segments[index].is_layer) layers.push_back(index);
  }
  const int per_stage = chunks_per_stage(options);
  if (!options.layers.empty()) check_given_split(options.layers, std::ssize(layers), stages, per_stage);
  const std::vector<int64_t> counts =
      options.layers.empty() ? balance_layers(std::ssize(layers), stages, per_stage, options.schedule) : options.layers;

  // A chunk starts at a layer, so other segments stay with the layer before them. Those after the last layer can also
  // make a chunk of their own, as can those before the first.
  const size_t tail = layers.empty() ? 0 : layers.back() + 1;
  std::vector<size_t> bounds{0};
  size_t assigned = 0;
  for (size_t chunk = 0; chunk < counts.size(); ++chunk) {
    assigned += counts[chunk];
    const size_t next = assigned < layers.size() ? layers[assigned] : tail;
    bounds.push_back(chunk + 1 == counts.size() ? segments.size() : next);
    if (bounds[chunk + 1] == bounds[chunk]) {
      fail<InputError>("pipeline: the split leaves chunk {} of {} with nothing to run; give it a layer", chunk,
                       counts.size());
    }
  }
  return bounds;
}

std::vector<std::vector<Tensor>> tensors_by_segment(const nn::Segmented& model) {
  std::unordered_multimap<std::string, size_t> users;
  for (size_t segment = 0; segment < model.segments().size(); ++segment) {
    for (const std::string& path : model.segments()[segment].uses) {
      // A segment that names the weight of an adapted layer knows nothing of the adapter, but may call the layer.
      const std::string owner = path.substr(0, path.rfind('.'));
      const bool is_adapted = path.ends_with(".weight") && adapter_of(model.get_submodule(owner));
      users.emplace(is_adapted ? owner : path, segment);
    }
  }
  std::vector<std::vector<Tensor>> tensors(model.segments().size());
  for (const NamedSlot& found : slots_of(model)) {
    // A segment names the tensor, or a module above it.
    for (size_t end = found.name.size(); end != std::string::npos; end = found.name.rfind('.', end - 1)) {
      const auto [first, last] = users.equal_range(found.name.substr(0, end));
      std::for_each(first, last, [&](const auto& user) { tensors[user.second].push_back(found.slot->tensor); });
    }
  }
  return tensors;
}

std::vector<bool> recomputed_segments(const nn::Segmented& model) {
  std::vector<bool> recomputed(model.segments().size());
  for (const auto& [path, module] : model.named_modules()) {
    if (!ModuleAccess::state(*module).recompute || std::ranges::none_of(module->parameters(), &Tensor::requires_grad))
      continue;
    const std::string prefix = path + '.';
    const auto overlaps = [&](const std::string& used) {
      return prefix.starts_with(used + '.') || used.starts_with(prefix);
    };
    for (size_t segment = 0; segment < recomputed.size(); ++segment) {
      if (std::ranges::any_of(model.segments()[segment].uses, overlaps)) recomputed[segment] = true;
    }
  }
  return recomputed;
}

bool can_defer_weights(const std::vector<bool>& recomputed, const std::vector<size_t>& bounds, int chunk) {
  for (size_t segment = bounds[chunk]; segment < bounds[chunk + 1]; ++segment) {
    if (recomputed[segment]) return false;
  }
  return true;
}

void recompute_layers(nn::ModuleBase& model) {
  const auto* segmented = dynamic_cast<const nn::Segmented*>(&model);
  if (segmented == nullptr) {
    fail("recompute needs an nn::Segmented model, which lists its layers; call set_recompute() on its blocks");
  }
  std::set<std::string> paths;
  for (const nn::Segment& segment : segmented->segments()) {
    if (segment.is_layer) paths.insert(segment.uses.begin(), segment.uses.end());
  }
  for (const auto& [path, module] : model.named_modules()) {
    if (paths.contains(path)) module->set_recompute();
  }
}

}  // namespace tessera::detail
