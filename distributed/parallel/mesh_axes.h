#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "distributed/mesh.h"

// The axes of a mesh, and what each one means. Code that treats axes alike walks `mesh_axes`, and code that needs a
// kind of rank asks for it by role. Only the code that implements an axis, such as the pipeline, names that axis.
namespace tessera::detail {

enum class Axis : uint8_t { data, tensor, pipeline, context };

/// What the ranks along an axis have to do with each other. An axis may have several roles.
struct AxisRoles {
  /// Each rank gets other samples of the global batch. Along any other axis, the ranks are given the same samples.
  bool splits_samples = false;
  /// The ranks hold the same parameters and average their gradients. ZeRO shards among them.
  bool holds_gradient_peers = false;
  /// Each rank computes with a slice of a layer's weights.
  bool splits_weights = false;
  /// Each rank runs some of the model's layers.
  bool splits_layers = false;
  /// Each rank computes with a part of every sample's sequence.
  bool splits_sequence = false;
};

using AxisRole = bool AxisRoles::*;

struct AxisTraits {
  Axis axis;
  std::string_view name;
  int dist::MeshOptions::* size;
  /// The axis's place in the numbering of ranks. Neighbours along the axis with the lowest have consecutive ranks, and
  /// so the fastest links.
  int nesting;
  AxisRoles roles;
  std::string_view flag;  ///< The program's option for its size.
  const char* help;
  /// Messages that list the sizes leave this axis out while its size is 1.
  bool is_optional = false;

  constexpr bool is_listed(int64_t given_size) const { return !is_optional || given_size != 1; }
};

// clang-format off
inline constexpr std::array mesh_axes{
    AxisTraits{Axis::data, "data", &dist::MeshOptions::data, 2, {.splits_samples = true, .holds_gradient_peers = true},
               "dp", "Data-parallel ranks, which split each batch (default: those that are left)"},
    AxisTraits{Axis::tensor, "tensor", &dist::MeshOptions::tensor, 0, {.splits_weights = true},
               "tp", "Tensor-parallel ranks, which split each layer"},
    AxisTraits{Axis::pipeline, "pipeline", &dist::MeshOptions::pipeline, 3, {.splits_layers = true},
               "pp", "Pipeline stages"},
    AxisTraits{Axis::context, "context", &dist::MeshOptions::context, 1,
               {.holds_gradient_peers = true, .splits_sequence = true},
               "cp", "Context-parallel ranks, which split each sequence of a language model", true},
};
// clang-format on

/// The axis whose size may be left out, and which then takes the ranks that the others leave.
inline constexpr Axis inferred_axis = Axis::data;

static_assert(sizeof(dist::MeshOptions) == (mesh_axes.size() + 1) * sizeof(int),
              "each field of MeshOptions needs a row, except `expert`, which does not multiply the ranks");
static_assert(std::ranges::all_of(mesh_axes,
                                  [](const AxisTraits& row) {
                                    return &row == &mesh_axes[static_cast<size_t>(row.axis)] &&
                                           std::ranges::count(mesh_axes, row.nesting, &AxisTraits::nesting) == 1;
                                  }),
              "the rows follow the order of Axis, and each has a nesting of its own");

constexpr const AxisTraits& traits_of(Axis axis) { return mesh_axes[static_cast<size_t>(axis)]; }

/// One value for each axis.
template <class T>
struct PerAxis {
  std::array<T, mesh_axes.size()> values{};

  constexpr T& operator[](Axis axis) { return values[static_cast<size_t>(axis)]; }
  constexpr const T& operator[](Axis axis) const { return values[static_cast<size_t>(axis)]; }
  friend bool operator==(const PerAxis&, const PerAxis&) = default;
};

/// Builds a PerAxis from a function of an axis's row.
template <class Function>
constexpr auto per_axis(const Function& value_of) {
  PerAxis<decltype(value_of(mesh_axes[0]))> result;
  for (const AxisTraits& row : mesh_axes) result[row.axis] = value_of(row);
  return result;
}

// Arithmetic on the sizes of a mesh, all of which must be set.

int64_t rank_count(const dist::MeshOptions& sizes);
/// The product of the sizes of the axes that have `role`.
int rank_count(const dist::MeshOptions& sizes, AxisRole role);
/// The number of parts that the global batch is split into.
inline int sample_rank_count(const dist::MeshOptions& sizes) { return rank_count(sizes, &AxisRoles::splits_samples); }
inline int gradient_peer_count(const dist::MeshOptions& sizes) {
  return rank_count(sizes, &AxisRoles::holds_gradient_peers);
}
/// The difference between the ranks of two neighbours along `axis`.
int stride_of(const dist::MeshOptions& sizes, Axis axis);
/// The length of the block of consecutive ranks that holds a group of ranks with `role`.
int span_of(const dist::MeshOptions& sizes, AxisRole role);
/// As in "data 2, tensor 1, pipeline 4".
std::string describe_sizes(const dist::MeshOptions& sizes);

/// One rank's groups in a mesh, as `groups_of(mesh)` returns them.
struct MeshGroups {
  dist::MeshOptions sizes{.data = 1};
  dist::ProcessGroup all{};
  /// The ranks that differ from this one along one axis only.
  PerAxis<dist::ProcessGroup> along{};
  /// The ranks that differ only along axes that split the samples. Between them, they hold the global batch once.
  dist::ProcessGroup samples{};
  /// The ranks that differ only along axes that hold gradient peers.
  dist::ProcessGroup gradient_peers{};
  /// The `sizes.expert` consecutive gradient peers that hold one copy of the experts, and exchange tokens.
  dist::ProcessGroup experts{};

  /// The lowest rank, in `all`, that is given the same samples as this one.
  int first_with_same_samples() const;
};

}  // namespace tessera::detail
