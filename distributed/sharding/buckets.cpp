#include "distributed/sharding/buckets.h"

#include <algorithm>
#include <map>
#include <type_traits>
#include <unordered_set>

#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/array/host_transfers.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/parallel/name_pattern.h"
#include "nn/containers.h"
#include "nn/mixture_of_experts.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

// Which modules are units

using ModuleSet = std::unordered_set<const nn::ModuleBase*>;
using Chain = std::vector<nn::ModuleBase*>;

/// Its numbered children only hold weights. They are never called, so they cannot be units.
bool holds_experts(const nn::ModuleBase& module) { return dynamic_cast<const nn::Experts*>(&module) != nullptr; }

/// A Sequential, a ModuleList, or a user's module that numbers its children as they do.
bool is_list(const nn::ModuleBase& module) {
  if (holds_experts(module)) return false;
  const auto& children = ModuleAccess::state(module).children;
  return dynamic_cast<const nn::Sequential*>(&module) != nullptr || (!children.empty() && children[0].first == "0");
}

bool holds_list(const nn::ModuleBase& module) {
  return is_list(module) || std::ranges::any_of(ModuleAccess::state(module).children,
                                                [](const auto& child) { return holds_list(*child.second); });
}

void add_default_units(const nn::ModuleBase& parent, ModuleSet& units) {
  for (const auto& [name, child] : parent.named_children()) {
    if (!is_list(parent) && holds_list(*child)) {
      add_default_units(*child, units);
    } else {
      units.insert(child);
    }
  }
}

ModuleSet named_units(const nn::ModuleBase& model, const std::vector<std::string>& patterns) {
  ModuleSet units;
  const nn::NamedModules modules = model.named_modules();
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const auto& [path, module] : modules) {
      if (path.empty() || !matches_pattern(pattern, path)) continue;
      units.insert(module);
      found = true;
    }
    if (!found)
      fail<InputError>("parallelize: the unit '{}' matches no module; print the model to see the names", pattern);
  }
  return units;
}

/// Keeps, for each parameter, the part of its chain of enclosing units that all its names share.
void intersect_chains(nn::ModuleBase& module, const ModuleSet& units, Chain around,
                      std::unordered_map<const TensorImpl*, Chain>& chains) {
  if (units.contains(&module)) around.push_back(&module);
  for (const Tensor& parameter : module.parameters(/*recurse=*/holds_experts(module))) {
    Chain& shared = chains.try_emplace(&impl_of(parameter), around).first->second;
    std::erase_if(shared, [&](const auto* unit) { return std::count(around.begin(), around.end(), unit) == 0; });
  }
  if (holds_experts(module)) return;
  for (const auto& child : module.named_children()) intersect_chains(*child.second, units, around, chains);
}

// The initial weights

/// One line for each tensor, which must be the same on every rank.
std::string outline(const nn::ModuleBase& model) {
  std::string lines;
  for (const nn::NamedTensors& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      const auto& leaf = impl_of(tensor).leaf;
      lines += text("{} {} {}{}{}\n", name, tensor.shape(), tensor.dtype(), tensor.requires_grad() ? " trained" : "",
                    leaf != nullptr && leaf->master.defined() ? " with a master" : "");
    }
  }
  return lines;
}

std::string line_at(const std::string& lines, size_t position) {
  if (position >= lines.size()) return "nothing more";
  const size_t start = position == 0 ? 0 : lines.rfind('\n', position - 1) + 1;
  return "'" + lines.substr(start, lines.find('\n', start) - start) + "'";
}

void require_one_model(const nn::ModuleBase& model, const dist::ProcessGroup& group) {
  const std::string mine = outline(model);
  const std::vector<std::string> hashes = group.all_gather_bytes(std::to_string(std::hash<std::string>()(mine)));
  const auto odd =
      std::find_if(hashes.begin(), hashes.end(), [&](const std::string& hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return;

  const auto rank = static_cast<int>(odd - hashes.begin());
  const auto outlines = group.all_gather_bytes(group.rank() == 0 || group.rank() == rank ? mine : "");
  const std::string& first = outlines[0];
  const std::string& other = outlines[static_cast<size_t>(rank)];
  const auto place =
      static_cast<size_t>(std::mismatch(first.begin(), first.end(), other.begin(), other.end()).first - first.begin());
  fail("parallelize: rank 0's model has {} where rank {}'s has {}; every rank must build the same model",
       line_at(first, place), rank, line_at(other, place));
}

/// The first rank's weights, which every rank starts from. Where that rank has not filled a parameter yet, only the
/// initialiser travels, and each rank creates just its own part.
class InitialWeights {
 public:
  /// This is a collective, which throws on every rank if their models differ.
  InitialWeights(const nn::ModuleBase& model, dist::ProcessGroup group);

  /// Writes the owned elements of parameter `index`, which is not distributed yet. This is a collective.
  void fill(size_t index, TensorImpl& parameter, const Shard& shard) const;

 private:
  dist::ProcessGroup group_;
  std::vector<std::optional<Initializer>> initializers_;
};

InitialWeights::InitialWeights(const nn::ModuleBase& model, dist::ProcessGroup group) : group_(std::move(group)) {
  for (const Tensor& parameter : model.parameters()) initializers_.push_back(impl_of(parameter).leaf->initializer);
  if (group_.device().is_meta()) return;  // A simulated rank has nobody to agree with.
  require_one_model(model, group_);

  static_assert(std::is_trivially_copyable_v<std::optional<Initializer>>);
  const size_t size = initializers_.size() * sizeof(std::optional<Initializer>);
  const std::string mine(reinterpret_cast<const char*>(initializers_.data()), group_.rank() == 0 ? size : 0);
  const std::string first = group_.all_gather_bytes(mine)[0];
  std::copy(first.begin(), first.end(), reinterpret_cast<char*>(initializers_.data()));
}

void InitialWeights::fill(size_t index, TensorImpl& parameter, const Shard& shard) const {
  // A 16-bit parameter without a master starts from its rounded values, as it would on one rank.
  const DType dtype = parameter.leaf->master.defined() ? DType::f32 : parameter.value.dtype();
  if (const auto& initializer = initializers_[index]) {
    // On the group's device, so that offloading does not change the values.
    const Array owned = cast(to_device(shard.weight, group_.device()), dtype);
    initialize_owned(shard.placement, owned, *initializer);
    copy_into(shard.weight, owned);
    return;
  }
  const Array whole = Array::empty(parameter.value.shape(), dtype, group_.device());
  if (group_.rank() == 0) copy_into(whole, full_precision_value(parameter));
  group_.broadcast(wrap(whole), 0);
  take_owned(shard.placement, shard.weight, whole);
}

// The buckets

/// Matrix libraries are fastest on aligned data.
int64_t aligned_size(int64_t elements) {
  constexpr int64_t alignment = 16;
  return (elements + alignment - 1) / alignment * alignment;
}

std::vector<int> ranks_from(int first, int count, int step) {
  std::vector<int> ranks(static_cast<size_t>(count));
  std::generate(ranks.begin(), ranks.end(), [&, next = first - step]() mutable { return next += step; });
  return ranks;
}

Unit& unit_for(FlatModel& flat, nn::ModuleBase* module, const std::vector<int>& chunks) {
  const auto found = std::find_if(flat.units.rbegin(), flat.units.rend(),
                                  [&](const Unit& unit) { return unit.module == module && unit.chunks == chunks; });
  return found != flat.units.rend() ? *found : flat.units.emplace_back(Unit{module, chunks});
}

Bucket& bucket_for(FlatModel& flat, const Bucket::Kind& kind, int64_t elements, int64_t limit) {
  const auto last = std::find_if(flat.buckets.rbegin(), flat.buckets.rend(),
                                 [&](const Bucket& bucket) { return bucket.kind == kind; });
  if (last != flat.buckets.rend() && !last->is_tied && (kind.unit != nullptr || last->size + elements <= limit) &&
      limit > 0)
    return *last;
  Bucket& bucket = flat.buckets.emplace_back(Bucket{kind});
  if (kind.unit != nullptr) kind.unit->buckets.push_back(&bucket);
  return bucket;
}

/// The groups over which parameters' partial gradients are summed.
class SumGroups {
 public:
  explicit SumGroups(const dist::Mesh& mesh) : mesh_(mesh) {}

  /// This is a collective, which ranks that do not hold the parameter call too.
  const dist::ProcessGroup& of(Axis axis, const TensorLayout& layout) {
    const dist::ProcessGroup& ranks = groups_of(mesh_).along[axis];
    const std::vector<int> members = summing_ranks(axis, ranks.rank(), layout, mesh_);
    if (!traits_of(axis).roles.splits_layers && std::ssize(members) == ranks.size()) return ranks;
    const auto [made, is_new] = subgroups_.try_emplace({axis, members});
    if (is_new) {
      made->second =
          ranks.subgroup(std::ranges::count(members, ranks.rank()) > 0 ? members : std::vector{ranks.rank()});
    }
    return made->second;
  }

 private:
  const dist::Mesh& mesh_;
  std::map<std::pair<Axis, std::vector<int>>, dist::ProcessGroup> subgroups_;
};

bool is_held_here(const TensorLayout& layout, const dist::Mesh& mesh) {
  if (!is_held_by_this_peer(layout, mesh)) return false;
  return std::ranges::all_of(mesh_axes, [&](const AxisTraits& row) {
    return std::ranges::count(holders_along(row.axis, layout, mesh), groups_of(mesh).along[row.axis].rank()) > 0;
  });
}

void assign_buckets(FlatModel& flat, const ParallelState& state) {
  std::unordered_map<const TensorImpl*, nn::ModuleBase*> modules;
  if (state.options.zero_stage == 3) modules = unit_modules(*state.model, state.options.units);
  SumGroups sum_groups(state.mesh);
  // By axis and size of group, which orders them alike on every rank.
  std::unordered_map<const Bucket*, std::map<std::pair<Axis, int>, Reduction>> sums;
  for (FlatParameter& parameter : flat.parameters) {
    const TensorLayout& layout = parameter.layout;
    const std::vector<Axis> summed = summed_axes(layout);
    for (const Axis axis : summed) sum_groups.of(axis, layout);
    if (!is_held_here(layout, state.mesh)) continue;

    const DType dtype = parameter.tensor.dtype();
    const bool trainable = parameter.tensor.requires_grad();
    const int64_t elements = parameter.local_shape.numel();
    const bool is_sharded = state.options.zero_stage == 3 && elements > state.options.whole_tensor_size;
    const Bucket::Kind kind{dtype,
                            trainable,
                            is_low_precision(dtype) && (trainable || parameter.impl().leaf->master.defined()),
                            layout.chunks,
                            is_sharded ? &unit_for(flat, modules.at(&parameter.impl()), layout.chunks) : nullptr,
                            &flat.groups_for(layout)};
    // A tied parameter has a bucket to itself, so that its stages shard it alike and can sum whole shards.
    const auto ties = [](Axis axis) { return traits_of(axis).roles.splits_layers; };
    const bool is_tied = std::ranges::any_of(summed, ties);
    Bucket& bucket = bucket_for(flat, kind, elements, is_tied ? 0 : state.options.bucket_size);
    bucket.is_tied = is_tied;
    bucket.parameters.push_back(&parameter);
    parameter.bucket = &bucket;
    parameter.offset = bucket.size;
    bucket.size += aligned_size(elements);
    for (const Axis axis : summed) {
      const dist::ProcessGroup& group = sum_groups.of(axis, layout);
      Reduction& sum =
          sums[&bucket].try_emplace({axis, group.size()}, Reduction{group, dist::ReduceOp::sum}).first->second;
      if (!ties(axis)) sum.parameters.push_back(&parameter);
    }
  }
  for (Bucket& bucket : flat.buckets) {
    const dist::ProcessGroup& replicas = bucket.groups().replicas;
    if (replicas.size() > 1) bucket.reductions.push_back({replicas, dist::ReduceOp::avg});
    for (auto& [key, sum] : sums[&bucket]) bucket.reductions.push_back(std::move(sum));
  }
}

void allocate(Bucket& bucket, const FlatModel& flat, Device device, std::optional<Device> host) {
  const int shard_count = bucket.groups().shard_count;
  bucket.shard_size = aligned_size((bucket.size + shard_count - 1) / shard_count);
  bucket.shard_begin = bucket.shard_size * bucket.groups().gather.rank();
  bucket.size = bucket.shard_size * shard_count;

  const auto shard_in = [&](DType dtype, Device where) { return full_array({bucket.shard_size}, 0, dtype, where); };
  const auto lay_out = [&](Array& whole, Array& shard, DType dtype, bool is_sharded) {
    whole = is_sharded ? Array::unallocated({bucket.size}, dtype, device) : full_array({bucket.size}, 0, dtype, device);
    shard = is_sharded ? shard_in(dtype, device) : whole.narrow(0, bucket.shard_begin, bucket.shard_size);
  };
  const DType wide = compute_type(bucket.kind.dtype);
  lay_out(bucket.values, bucket.value_shard, bucket.kind.dtype, bucket.kind.unit != nullptr);
  bucket.master = bucket.kind.has_master || host ? shard_in(wide, host.value_or(device)) : bucket.value_shard;
  if (!bucket.kind.trainable) return;
  lay_out(bucket.grads, bucket.grad_shard, wide, flat.shards_gradients);
  if (!host) return;
  bucket.offloaded_grad = device.is_cuda() ? pinned_array({bucket.shard_size}, wide, device)
                                           : Array::empty({bucket.shard_size}, wide, *host);
  fill(bucket.offloaded_grad, 0);
}

void describe_owned(const FlatParameter& parameter, Shard& shard, Device update_device) {
  const Bucket* bucket = parameter.bucket;
  if (bucket == nullptr) {
    shard.weight = Array::empty({0}, compute_type(parameter.tensor.dtype()), update_device);
    return;
  }
  const bool offloaded = bucket->offloaded_grad.defined();
  shard.weight = parameter.in_shard(bucket->master);
  if (bucket->kind.has_master && !offloaded) shard.rounded_copy = parameter.in_shard(bucket->value_shard);
  shard.placement.owned_begin =
      std::clamp<int64_t>(bucket->shard_begin - parameter.offset, 0, parameter.local_shape.numel());
  shard.placement.owned_end = shard.placement.owned_begin + shard.weight.numel();
}

/// Makes the handle a view of its bucket.
void adopt(const FlatParameter& parameter, Shard shard, Device device) {
  TensorImpl& impl = parameter.impl();
  LeafState& leaf = *impl.leaf;
  const Bucket* bucket = parameter.bucket;
  leaf.sink->clear();
  impl.value = bucket != nullptr ? parameter.in_whole(bucket->values)
                                 : Array::unallocated(parameter.local_shape, impl.value.dtype(), device);
  impl.unfilled = false;
  impl.awaits_owner = true;
  leaf.initializer.reset();
  leaf.master = {};
  leaf.shard = std::make_shared<Shard>(std::move(shard));
}

}  // namespace

Array FlatParameter::in_whole(const Array& whole) const {
  return whole.as_strided(local_shape, contiguous_strides(local_shape), whole.offset() + offset);
}

Array FlatParameter::in_shard(const Array& shard) const {
  if (!shard.defined()) return {};
  const auto within = [&](int64_t position) {
    return std::clamp<int64_t>(position - bucket->shard_begin, 0, bucket->shard_size);
  };
  return shard.narrow(0, within(offset), within(offset + local_shape.numel()) - within(offset));
}

bool Bucket::serves(int chunk) const { return std::count(kind.chunks.begin(), kind.chunks.end(), chunk) > 0; }

void Bucket::set_awaited(bool awaited) const {
  for (const FlatParameter* parameter : parameters) parameter->impl().awaits_owner = awaited;
  if (kind.unit != nullptr) values.storage()->set_supplier(awaited ? &kind.unit->supplier : nullptr);
}

std::unordered_map<const TensorImpl*, nn::ModuleBase*> unit_modules(const nn::ModuleBase& model,
                                                                    const std::vector<std::string>& patterns) {
  ModuleSet units = named_units(model, patterns);
  if (patterns.empty()) add_default_units(model, units);
  std::unordered_map<const TensorImpl*, Chain> chains;
  intersect_chains(model.get_submodule(""), units, {}, chains);

  std::unordered_map<const TensorImpl*, nn::ModuleBase*> innermost;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): it fills another unordered map.
  for (const auto& [parameter, chain] : chains) innermost[parameter] = chain.empty() ? nullptr : chain.back();
  return innermost;
}

ShardGroups::ShardGroups(const dist::Mesh& mesh, int stride, int shards)
    : shard_count(shards), losses_per_gradient(stride) {
  const dist::ProcessGroup& all_peers = groups_of(mesh).gradient_peers;
  peers = all_peers.subgroup(ranks_from(all_peers.rank() % stride, all_peers.size() / stride, stride));
  const int place = peers.rank() % shard_count;
  gather = peers.subgroup(ranks_from(peers.rank() - place, shard_count, 1));
  scatter = shard_count == 1 || shard_count == peers.size()
                ? peers
                : peers.subgroup(ranks_from(peers.rank() - place, shard_count, 1));
  if (shard_count > 1 && shard_count < peers.size())
    replicas = peers.subgroup(ranks_from(place, peers.size() / shard_count, shard_count));
}

int checked_shard_count(const dist::Mesh& mesh, const dist::ParallelOptions& options) {
  const int ranks = groups_of(mesh).gradient_peers.size();
  if (options.zero_stage < 0 || options.zero_stage > 3) {
    fail<InputError>("parallelize: the ZeRO stage is {}; it must be 0, 1, 2 or 3", options.zero_stage);
  }
  if (options.zero_group > 0 && ranks % options.zero_group != 0) {
    fail<InputError>("parallelize: a ZeRO group of {} does not divide the {} data ranks", options.zero_group, ranks);
  }
  if (options.bucket_size < 1)
    fail<InputError>("parallelize: bucket_size is {}; it must be positive", options.bucket_size);
  if (options.whole_tensor_size < 0) {
    fail<InputError>("parallelize: whole_tensor_size is {}; it must be 0 or more", options.whole_tensor_size);
  }
  if (options.zero_stage == 0) return 1;
  return options.zero_group > 0 ? options.zero_group : ranks;
}

void flatten_model(FlatModel& flat, const ParallelState& state, const LayoutMap& layouts,
                   const std::weak_ptr<ShardOwner>& owner) {
  const dist::Mesh& mesh = state.mesh;
  const InitialWeights initial(*state.model, mesh.all());
  const int shard_count = checked_shard_count(mesh, state.options);
  flat.shards_gradients = state.options.zero_stage >= 2;
  flat.groups = ShardGroups(mesh, 1, shard_count);
  if (const int experts = mesh.expert().size(); experts > 1)
    flat.expert_groups.emplace(mesh, experts, expert_shard_count(shard_count, experts));
  for (const Tensor& parameter : state.model->parameters()) {
    const TensorLayout layout = layout_of(layouts, parameter);
    flat.parameters.push_back({parameter, layout, Placement{parameter.shape(), layout.slice}.local_shape()});
  }
  assign_buckets(flat, state);

  const Device device = mesh.all().device();
  const auto host = state.options.offload ? std::optional(device.is_meta() ? device : Device::cpu()) : std::nullopt;
  for (Bucket& bucket : flat.buckets) allocate(bucket, flat, device, host);

  const std::shared_ptr<Group> group = as_core_group(mesh.all());
  for (size_t index = 0; index < flat.parameters.size(); ++index) {
    const FlatParameter& parameter = flat.parameters[index];
    const int shards = flat.groups_for(parameter.layout).shard_count;
    Shard shard{.placement = placement_of(parameter.tensor.shape(), parameter.layout, mesh, shards, group),
                .owner = owner,
                .index = index};
    describe_owned(parameter, shard, host.value_or(device));
    initial.fill(index, parameter.impl(), shard);
    adopt(parameter, std::move(shard), device);
  }
}

void place_buffers(const ParallelState& state, const LayoutMap& layouts) {
  const dist::Mesh& mesh = state.mesh;
  for (const Tensor& buffer : state.model->buffers()) {
    TensorImpl& impl = impl_of(buffer);
    retarget(impl, mesh.all().device(), buffer.dtype(), false);
    impl.value = contiguous(impl.value);
    mesh.all().broadcast(buffer, 0);
    if (mesh.pipeline().size() == 1) continue;
    Shard shard{
        .placement = placement_of(buffer.shape(), layout_of(layouts, buffer), mesh, 1, as_core_group(mesh.all())),
        .weight = reshape(impl.value, {buffer.numel()})};
    shard.placement.owned_end = buffer.numel();
    leaf_state(impl).shard = std::make_shared<Shard>(std::move(shard));
  }
}

}  // namespace tessera::detail
