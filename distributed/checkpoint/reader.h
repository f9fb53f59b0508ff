#pragma once

#include <map>
#include <set>
#include <string>

#include "core/array/placement.h"
#include "core/io/safetensors.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/manifest.h"

namespace tessera::detail {

/// Reads parts of a checkpoint's tensors, touching only the files and blocks that hold them, and checks each block.
class CheckpointReader {
 public:
  explicit CheckpointReader(std::filesystem::path checkpoint);

  /// Opens the ranks' files now, as many as it may, so that they stay readable if the checkpoint is deleted.
  void hold_files();

  const Manifest& manifest() const { return manifest_; }
  dist::CheckpointInfo info() const;
  /// How messages about what was added under `name` start.
  std::string where(const std::string& name) const;

  /// Throws InputError unless something of this kind was saved under `name`.
  void require(const std::string& name, std::string_view kind) const;
  /// The rest of each key that starts with `prefix`.
  std::set<std::string> keys_under(const std::string& prefix) const;
  bool contains(const std::string& key) const;
  /// The key that a tensor is stored under, which differs for an alias. Throws InputError if it is missing.
  const std::string& resolve(const std::string& key) const;
  /// Throws InputError if it is missing.
  const StoredTensor& tensor(const std::string& key) const;

  /// The owned elements, flat, in host memory and the stored dtype. The placement has the tensor's shape.
  Array read(const std::string& key, const Placement& placement);
  Array read_whole(const std::string& key);

 private:
  /// The piece's file, checked to hold what the manifest says.
  const SafetensorsReader& file_of(const std::string& key, const StoredPiece& piece);
  Array read_block(const std::string& key, const StoredPiece& piece, int64_t first, int64_t count);

  std::filesystem::path path_;
  Manifest manifest_;
  std::map<int64_t, SafetensorsReader> files_;
  int64_t bytes_read_ = 0;
};

}  // namespace tessera::detail
