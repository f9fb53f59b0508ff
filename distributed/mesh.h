#pragma once

#include <memory>

#include "process_group.h"

namespace tessera {

namespace dist {
class Mesh;
}  // namespace dist

namespace detail {
struct MeshGroups;
const MeshGroups& groups_of(const dist::Mesh& mesh);
}  // namespace detail

namespace dist {

struct MeshOptions {
  int data = 0;  ///< 0: as many as the other axes leave.
  int tensor = 1;
  int pipeline = 1;
  int context = 1;  ///< The ranks that split each sample's sequence.
  /// Splits the experts among this many of the data and context ranks. It adds no ranks.
  int expert = 1;
};

/// Arranges a group's ranks along four axes:
/// rank = ((stage * data + data rank) * context + context rank) * tensor + tensor rank.
class Mesh {
 public:
  /// This rank alone.
  Mesh() = default;
  /// A collective. Throws InputError, before any communication, if the sizes do not multiply to the group's.
  explicit Mesh(const ProcessGroup& group, const MeshOptions& options = {});

  const ProcessGroup& all() const;
  /// The ranks that differ from this one along one axis only.
  const ProcessGroup& data() const;
  const ProcessGroup& tensor() const;
  const ProcessGroup& pipeline() const;
  const ProcessGroup& context() const;
  /// The consecutive data and context ranks that hold one copy of the experts between them.
  const ProcessGroup& expert() const;

 private:
  friend const detail::MeshGroups& detail::groups_of(const Mesh& mesh);
  std::shared_ptr<const detail::MeshGroups> groups_;
};

}  // namespace dist
}  // namespace tessera
