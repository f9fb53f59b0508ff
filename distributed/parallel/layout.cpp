#include "distributed/parallel/layout.h"

#include <numeric>
#include <utility>

namespace tessera::detail {

TensorLayout layout_of(const LayoutMap& layouts, const Tensor& tensor) {
  const auto found = layouts.find(&impl_of(tensor));
  TensorLayout layout = found != layouts.end() ? found->second : TensorLayout();
  if (layout.chunks.empty()) {
    layout.chunks = {0};
    layout.stages = {0};
  }
  return layout;
}

std::vector<int> holders_along(Axis axis, const TensorLayout& layout, const dist::Mesh& mesh) {
  if (traits_of(axis).roles.splits_layers) return {layout.stages.begin(), layout.stages.end()};
  std::vector<int> ranks(groups_of(mesh).along[axis].size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> summing_ranks(Axis axis, int rank, const TensorLayout& layout, const dist::Mesh& mesh) {
  if (layout.along[axis] != Distribution::sharded) return holders_along(axis, layout, mesh);
  std::vector<int> ranks(layout.slice_copies);
  std::iota(ranks.begin(), ranks.end(), rank - rank % layout.slice_copies);
  return ranks;
}

std::vector<Axis> summed_axes(const TensorLayout& layout) {
  std::vector<Axis> axes;
  for (const AxisTraits& row : mesh_axes) {
    const bool has_copies = row.roles.splits_weights && layout.slice_copies > 1;
    if (!row.roles.holds_gradient_peers && (has_copies || layout.along[row.axis] == Distribution::partial))
      axes.push_back(row.axis);
  }
  return axes;
}

bool is_held_by_this_peer(const TensorLayout& layout, const dist::Mesh& mesh) {
  return !layout.expert_rank || *layout.expert_rank == mesh.expert().rank();
}

Placement placement_of(const Shape& shape, const TensorLayout& layout, const dist::Mesh& mesh, int shard_count,
                       std::shared_ptr<Group> group) {
  const MeshGroups& groups = groups_of(mesh);
  const int place_among_holders = groups.gradient_peers.rank() / (layout.expert_rank ? groups.experts.size() : 1);
  Placement placement{.global_shape = shape,
                      .slice = layout.slice,
                      .is_primary = is_held_by_this_peer(layout, mesh) && place_among_holders < shard_count,
                      .is_whole = shard_count == 1 && !layout.expert_rank,
                      .group = std::move(group)};
  for (const AxisTraits& row : mesh_axes) {
    const dist::ProcessGroup& ranks = groups.along[row.axis];
    if (row.roles.holds_gradient_peers || ranks.size() == 1) continue;
    const bool is_sliced = row.roles.splits_weights && layout.along[row.axis] == Distribution::sharded;
    // Of the ranks that hold the same values, be that the tensor or a slice, the first is the primary owner.
    placement.is_primary &= is_sliced ? ranks.rank() % layout.slice_copies == 0
                                      : ranks.rank() == holders_along(row.axis, layout, mesh).front();
    placement.is_whole &= !is_sliced && !row.roles.splits_layers;
  }
  return placement;
}

}  // namespace tessera::detail
