#pragma once

#include <vector>

#include "core/array/placement.h"
#include "distributed/mesh.h"

namespace tessera::detail {

struct FlatModel;

/// Where all of a parameter lies. Ranks are those of `Mesh::all`, in ascending order.
struct Holders {
  /// Elements that some ranks update, each of them alike.
  struct Part {
    Placement placement;  ///< Only its shape, slice and range are set.
    std::vector<int> replicas;

    int64_t size() const { return placement.owned_end - placement.owned_begin; }
  };

  Shape shape;
  std::vector<int> ranks;  ///< Those that compute with the parameter, whether or not they have a part.
  std::vector<Part> parts;
};

/// Asks every rank what it has of the parameters with these indices. This is a collective, and the host waits.
std::vector<Holders> find_holders(const FlatModel& flat, const dist::Mesh& mesh, const std::vector<size_t>& parameters);

}  // namespace tessera::detail
