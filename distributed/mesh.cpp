#include "distributed/mesh.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "core/errors/fail.h"
#include "distributed/parallel/mesh_axes.h"

namespace tessera::detail {
namespace {

/// Lists "name size" for each axis, without the inferred axis if its size is left out, or an unused optional one.
std::string list_sizes(const dist::MeshOptions& sizes, std::string_view separator) {
  std::vector<std::string> parts;
  for (const AxisTraits& row : mesh_axes) {
    const int size = sizes.*row.size;
    if ((row.axis != inferred_axis || size != 0) && row.is_listed(size)) parts.push_back(text("{} {}", row.name, size));
  }
  return fmt::to_string(fmt::join(parts, separator));
}

/// Checks the sizes against the number of ranks, and fills in the one that was left out.
dist::MeshOptions resolved_sizes(const dist::MeshOptions& given, int ranks) {
  for (const AxisTraits& row : mesh_axes) {
    if (given.*row.size >= (row.axis == inferred_axis ? 0 : 1)) continue;
    fail<InputError>("Mesh: the sizes are {}; each must be at least 1", describe_sizes(given));
  }
  dist::MeshOptions sizes = given;
  int left = ranks;  // Dividing cannot overflow, as multiplying the sizes could. 0 means that one did not divide.
  for (const AxisTraits& row : mesh_axes) {
    if (const int size = given.*row.size; size > 0) left = left % size == 0 ? left / size : 0;
  }
  for (const AxisTraits& row : mesh_axes) {
    if (sizes.*row.size == 0 && left > 0) sizes.*row.size = std::exchange(left, 1);
  }
  if (left != 1) {
    fail<InputError>("Mesh: {} does not fit {} ranks; the sizes must multiply to the number of ranks",
                     list_sizes(given, " x "), ranks);
  }
  if (const int peers = gradient_peer_count(sizes); sizes.expert < 1 || peers % sizes.expert != 0) {
    fail<InputError>("Mesh: expert is {}; it must divide the {} ranks of the data and context axes, in {}",
                     sizes.expert, peers, list_sizes(sizes, " x "));
  }
  return sizes;
}

/// The ranks that differ from this one only along the chosen axes, in ascending order.
std::vector<int> ranks_along(const MeshGroups& mesh, const PerAxis<bool>& chosen) {
  std::vector<int> ranks{mesh.all.rank()};
  for (const AxisTraits& row : mesh_axes) {
    if (!chosen[row.axis]) continue;
    const int size = mesh.sizes.*row.size;
    const int stride = stride_of(mesh.sizes, row.axis);
    const int own = mesh.all.rank() / stride % size;
    for (const int rank : std::exchange(ranks, {})) {
      for (int index = 0; index < size; ++index) ranks.push_back(rank + (index - own) * stride);
    }
  }
  std::ranges::sort(ranks);
  return ranks;
}

/// The group across all the axes with `role`. A new group costs a communicator, so an axis's own is used if it will do.
dist::ProcessGroup group_with_role(const MeshGroups& mesh, AxisRole role) {
  const int size = rank_count(mesh.sizes, role);
  for (const AxisTraits& row : mesh_axes) {
    if (row.roles.*role && mesh.sizes.*row.size == size) return mesh.along[row.axis];
  }
  return mesh.all.subgroup(ranks_along(mesh, per_axis([&](const AxisTraits& row) { return row.roles.*role; })));
}

std::shared_ptr<const MeshGroups> make_groups(const dist::ProcessGroup& all, const dist::MeshOptions& options) {
  MeshGroups mesh{.sizes = resolved_sizes(options, all.size()), .all = all};
  for (const AxisTraits& row : mesh_axes) {
    PerAxis<bool> only_this;
    only_this[row.axis] = true;
    mesh.along[row.axis] = all.subgroup(ranks_along(mesh, only_this));
  }
  mesh.samples = group_with_role(mesh, &AxisRoles::splits_samples);
  mesh.gradient_peers = group_with_role(mesh, &AxisRoles::holds_gradient_peers);
  std::vector<int> sharing_experts(mesh.sizes.expert);
  std::iota(sharing_experts.begin(), sharing_experts.end(),
            mesh.gradient_peers.rank() / mesh.sizes.expert * mesh.sizes.expert);
  mesh.experts = mesh.gradient_peers.subgroup(sharing_experts);
  return std::make_shared<const MeshGroups>(std::move(mesh));
}

}  // namespace

int64_t rank_count(const dist::MeshOptions& sizes) {
  int64_t count = 1;
  for (const AxisTraits& row : mesh_axes) count *= sizes.*row.size;
  return count;
}

int rank_count(const dist::MeshOptions& sizes, AxisRole role) {
  int count = 1;
  for (const AxisTraits& row : mesh_axes) count *= row.roles.*role ? sizes.*row.size : 1;
  return count;
}

int stride_of(const dist::MeshOptions& sizes, Axis axis) {
  int stride = 1;
  for (const AxisTraits& row : mesh_axes) stride *= row.nesting < traits_of(axis).nesting ? sizes.*row.size : 1;
  return stride;
}

int span_of(const dist::MeshOptions& sizes, AxisRole role) {
  int span = 1;
  for (const AxisTraits& row : mesh_axes) {
    if (row.roles.*role) span = std::max(span, stride_of(sizes, row.axis) * sizes.*row.size);
  }
  return span;
}

std::string describe_sizes(const dist::MeshOptions& sizes) {
  return list_sizes(sizes, ", ") + (sizes.expert == 1 ? "" : text(", expert {}", sizes.expert));
}

int MeshGroups::first_with_same_samples() const {
  return ranks_along(*this, per_axis([](const AxisTraits& row) { return !row.roles.splits_samples; })).front();
}

const MeshGroups& groups_of(const dist::Mesh& mesh) {
  static const MeshGroups alone;
  return mesh.groups_ != nullptr ? *mesh.groups_ : alone;
}

}  // namespace tessera::detail

namespace tessera::dist {

Mesh::Mesh(const ProcessGroup& group, const MeshOptions& options) : groups_(detail::make_groups(group, options)) {}

const ProcessGroup& Mesh::all() const { return detail::groups_of(*this).all; }
const ProcessGroup& Mesh::data() const { return detail::groups_of(*this).along[detail::Axis::data]; }
const ProcessGroup& Mesh::tensor() const { return detail::groups_of(*this).along[detail::Axis::tensor]; }
const ProcessGroup& Mesh::pipeline() const { return detail::groups_of(*this).along[detail::Axis::pipeline]; }
const ProcessGroup& Mesh::context() const { return detail::groups_of(*this).along[detail::Axis::context]; }
const ProcessGroup& Mesh::expert() const { return detail::groups_of(*this).experts; }

}  // namespace tessera::dist
