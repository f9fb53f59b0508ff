#pragma once

#include <string>
#include <vector>

#include "core/array/placement.h"
#include "distributed/checkpoint/manifest.h"

namespace tessera::detail {

/// One rank's share of a checkpoint, copied to plain host memory, so that any thread can write it while training goes
/// on. The first rank's manifest describes every tensor and alias; another's lists only the pieces that it writes.
class Snapshot {
 public:
  /// `manifest` has no tensors yet.
  Snapshot(int rank, Manifest manifest) : rank_(rank), manifest_(std::move(manifest)) {}

  /// Whether this rank saves its elements of such a tensor. Of a whole one, the first rank does.
  bool saves(const Placement& placement) const;
  /// `owned` is flat, or has the shape of a whole tensor. It may be undefined where this rank saves nothing.
  void add(const std::string& key, DType dtype, const Placement& placement, const Array& owned);
  void add_whole(const std::string& key, const Array& values);
  void add_alias(const std::string& alias, const std::string& key);
  /// Notes that a tensor which has been added holds weights, as opposed to a buffer.
  void mark_parameter(const std::string& key);

  /// Writes and syncs this rank's file, releasing the copies. Returns a manifest of what it holds.
  const Manifest& write(const std::filesystem::path& folder);

 private:
  struct Copy {
    std::string key;
    size_t piece;
    std::string bytes;
  };

  int rank_;
  Manifest manifest_;
  std::vector<Copy> copies_;
  size_t checkpoint_bytes_ = 0;  ///< Of the whole tensors, whichever ranks save them.
};

}  // namespace tessera::detail
