#pragma once

#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"
#include "distributed/parallel/mesh_axes.h"

namespace tessera::detail {

/// How a parameter lies on one axis of the mesh. ZeRO is not part of it: ZeRO shards what gradient peers have in
/// common.
enum class Distribution : uint8_t {
  /// Every rank holds the same values and computes the same gradient, so nothing is reduced.
  replicated,
  /// Each element is held by one rank, so nothing is reduced.
  sharded,
  /// Several ranks hold the same values, and each computes one term of the gradient. Gradient peers average their
  /// terms, and the ranks of any other axis sum them.
  partial,
};

/// How a parameter lies on an axis unless a tensor plan or a pipeline says otherwise.
constexpr Distribution default_distribution(const AxisTraits& row) {
  if (row.roles.holds_gradient_peers) return Distribution::partial;
  return row.roles.splits_layers ? Distribution::sharded : Distribution::replicated;
}

/// Where a parameter or buffer lies on the mesh. Tensor and pipeline parallelism only declare it, and the sharding
/// engine moves the data.
struct TensorLayout {
  PerAxis<Distribution> along = per_axis(default_distribution);
  /// This rank's part, if the tensor is sharded on the axis that splits weights.
  std::optional<Slice> slice;
  /// How many consecutive ranks of that axis hold the same slice. Each computes one term of its gradient.
  int slice_copies = 1;
  /// The model chunks that use it, ascending.
  std::vector<int> chunks;
  /// The stages of those chunks. If there are several, the tensor is partial on the axis that splits layers.
  std::set<int> stages;
  /// For an expert's weight under expert parallelism: the member of each expert group that holds it.
  std::optional<int> expert_rank;
};

using LayoutMap = std::unordered_map<const TensorImpl*, TensorLayout>;

/// What was declared for `tensor`, or the default. A tensor that no chunk uses belongs to chunk 0.
TensorLayout layout_of(const LayoutMap& layouts, const Tensor& tensor);

/// The ranks along `axis` that hold any of the tensor, ascending: the stages that use it on an axis that splits layers,
/// and all ranks on any other.
std::vector<int> holders_along(Axis axis, const TensorLayout& layout, const dist::Mesh& mesh);

/// The ranks along `axis` that sum the tensor's gradient with `rank`, if that axis is one of `summed_axes`.
std::vector<int> summing_ranks(Axis axis, int rank, const TensorLayout& layout, const dist::Mesh& mesh);

/// The axes along which the holders sum the gradient, after the gradient peers have averaged it.
std::vector<Axis> summed_axes(const TensorLayout& layout);

/// False for an expert that other gradient peers hold.
bool is_held_by_this_peer(const TensorLayout& layout, const dist::Mesh& mesh);

/// The placement of a tensor that is sharded among `shard_count` consecutive gradient peers, of those that hold it. The
/// caller fills in the owned range. `group` stands for the whole mesh.
Placement placement_of(const Shape& shape, const TensorLayout& layout, const dist::Mesh& mesh, int shard_count,
                       std::shared_ptr<Group> group);

}  // namespace tessera::detail
