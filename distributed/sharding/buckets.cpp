#include "distributed/sharding/flat_model.h"

#include <algorithm>
#include <map>
#include <set>

#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/array/host_transfers.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/sharding/initial_weights.h"
#include "distributed/sharding/units.h"

namespace tessera::detail {
namespace {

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
  if (last != flat.buckets.rend() && !last->tie && (kind.unit != nullptr || last->size + elements <= limit) &&
      limit > 0)
    return *last;
  Bucket& bucket = flat.buckets.emplace_back(Bucket{kind});
  if (kind.unit != nullptr) kind.unit->buckets.push_back(&bucket);
  return bucket;
}

void assign_buckets(FlatModel& flat, const ParallelState& state) {
  const dist::ProcessGroup& pipeline = state.mesh.pipeline();
  const auto modules = unit_modules(*state.model, state.options.units);
  std::map<std::vector<int>, dist::ProcessGroup> ties;
  for (Member& member : flat.members) {
    const std::vector<int> stages = holders_along(Axis::pipeline, member.layout, state.mesh);
    const bool is_here = std::count(stages.begin(), stages.end(), pipeline.rank()) > 0;
    const bool is_tied = stages.size() > 1;
    if (is_tied && !ties.contains(stages))
      ties[stages] = pipeline.subgroup(is_here ? stages : std::vector{pipeline.rank()});
    if (!is_here) continue;

    const DType dtype = member.parameter.dtype();
    const bool trainable = member.parameter.requires_grad();
    const int64_t elements = member.local_shape.numel();
    const bool is_sharded = state.options.zero_stage == 3 && elements > state.options.whole_tensor_size;
    const Bucket::Kind kind{dtype, trainable, is_16_bit(dtype) && (trainable || member.leaf().master.defined()),
                            member.layout.chunks,
                            is_sharded ? &unit_for(flat, modules.at(&member.impl()), member.layout.chunks) : nullptr};
    // A tied parameter has a bucket to itself, so that its stages divide it among their ranks alike.
    Bucket& bucket = bucket_for(flat, kind, elements, is_tied ? 0 : state.options.bucket_size);
    if (is_tied) bucket.tie = ties[stages];
    bucket.add(member);
  }
}

void allocate(Bucket& bucket, const FlatModel& flat, Device device, std::optional<Device> host) {
  constexpr int64_t alignment = 16;
  const int64_t share = (bucket.size + flat.shard_count - 1) / flat.shard_count;
  bucket.shard_size = (share + alignment - 1) / alignment * alignment;
  bucket.shard_begin = bucket.shard_size * flat.groups.gather.rank();
  bucket.size = bucket.shard_size * flat.shard_count;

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

void describe_owned(const Member& member, Shard& shard, Device update_device) {
  const Bucket* bucket = member.bucket;
  if (bucket == nullptr) {
    shard.weight = Array::empty({0}, compute_type(member.parameter.dtype()), update_device);
    shard.grad = shard.weight;
    return;
  }
  const bool offloaded = bucket->offloaded_grad.defined();
  shard.weight = member.in_shard(bucket->master);
  shard.grad = member.in_shard(offloaded ? bucket->offloaded_grad : bucket->grad_shard);
  if (bucket->kind.has_master && !offloaded) shard.rounded_copy = member.in_shard(bucket->value_shard);
  shard.placement.owned_begin = std::clamp<int64_t>(bucket->shard_begin - member.offset, 0, member.local_shape.numel());
  shard.placement.owned_end = shard.placement.owned_begin + shard.weight.numel();
}

/// Makes the handle a view of its bucket.
void adopt(const Member& member, Shard shard, Device device) {
  TensorImpl& impl = member.impl();
  LeafState& leaf = member.leaf();
  const Bucket* bucket = member.bucket;
  clear_gradient(leaf);
  impl.value = bucket != nullptr ? member.in_whole(bucket->values)
                                 : Array::unallocated(member.local_shape, impl.value.dtype(), device);
  impl.unfilled = false;
  impl.awaits_owner = true;
  leaf.initializer.reset();
  leaf.master = {};
  leaf.accumulator.reset();
  leaf.grad_is_fixed = true;
  if (bucket != nullptr && bucket->kind.trainable) leaf.grad = member.in_whole(bucket->grads);
  leaf.shard = std::make_shared<Shard>(std::move(shard));
}

}  // namespace

ShardGroups::ShardGroups(const dist::Mesh& mesh, int shard_count) : tensor(mesh.tensor()) {
  const dist::ProcessGroup& ranks = groups_of(mesh).gradient_peers;
  const int place = ranks.rank() % shard_count;
  data = ranks.subgroup(ranks_from(0, ranks.size(), 1));
  gather = ranks.subgroup(ranks_from(ranks.rank() - place, shard_count, 1));
  scatter = shard_count == 1 || shard_count == ranks.size()
                ? data
                : ranks.subgroup(ranks_from(ranks.rank() - place, shard_count, 1));
  if (shard_count > 1 && shard_count < ranks.size())
    replicas = ranks.subgroup(ranks_from(place, ranks.size() / shard_count, shard_count));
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
  flat.shard_count = checked_shard_count(mesh, state.options);
  flat.shards_gradients = state.options.zero_stage >= 2;
  flat.groups = ShardGroups(mesh, flat.shard_count);
  for (const Tensor& parameter : state.model->parameters()) {
    const TensorLayout layout = layout_of(layouts, parameter);
    flat.members.push_back({parameter, layout, Placement{parameter.shape(), layout.slice}.local_shape()});
  }
  assign_buckets(flat, state);

  const Device device = mesh.all().device();
  const auto host = state.options.offload ? std::optional(device.is_meta() ? device : Device::cpu()) : std::nullopt;
  for (Bucket& bucket : flat.buckets) allocate(bucket, flat, device, host);

  const std::shared_ptr<Group> group = as_core_group(mesh.all());
  for (size_t index = 0; index < flat.members.size(); ++index) {
    const Member& member = flat.members[index];
    Shard shard{.placement = placement_of(member.parameter.shape(), member.layout, mesh, flat.shard_count, group),
                .gradient_is_local = flat.shard_count == 1 && !flat.shards_gradients && !host,
                .owner = owner,
                .index = index};
    describe_owned(member, shard, host.value_or(device));
    initial.fill(index, member.impl(), shard);
    adopt(member, std::move(shard), device);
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
