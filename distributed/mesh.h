#pragma once

#include "process_group.h"

namespace tessera::dist {

struct MeshOptions {
  int data = 0;  ///< 0: as many as the other two leave.
  int tensor = 1;
  int pipeline = 1;
};

/// Arranges a group's ranks along three axes: rank = (stage * data + data rank) * tensor + tensor rank.
class Mesh {
 public:
  /// This rank alone.
  Mesh() = default;
  /// A collective. Throws InputError, before any communication, if the sizes do not multiply to the group's.
  explicit Mesh(const ProcessGroup& group, const MeshOptions& options = {});

  const ProcessGroup& all() const { return all_; }
  /// The ranks that differ from this one along one axis only.
  const ProcessGroup& data() const { return data_; }
  const ProcessGroup& tensor() const { return tensor_; }
  const ProcessGroup& pipeline() const { return pipeline_; }

 private:
  ProcessGroup all_;
  ProcessGroup data_;
  ProcessGroup tensor_;
  ProcessGroup pipeline_;
};

}  // namespace tessera::dist
