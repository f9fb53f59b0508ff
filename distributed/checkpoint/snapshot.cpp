#include "distributed/checkpoint/snapshot.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/heartbeat.h"
#include "core/errors/fail.h"
#include "core/io/safetensors.h"
#include "distributed/checkpoint/parts.h"

namespace tessera::detail {
namespace {

/// Small blocks let another layout read little more than it needs, and bounds on their number keep manifests short.
int64_t block_bytes_for(size_t piece_bytes, size_t checkpoint_bytes) {
  constexpr size_t least_block_bytes = size_t{1} << 14;
  constexpr size_t most_in_piece = size_t{1} << 10;
  constexpr size_t most_in_checkpoint = size_t{1} << 20;
  return static_cast<int64_t>(
      std::bit_ceil(std::max({least_block_bytes, piece_bytes / most_in_piece, checkpoint_bytes / most_in_checkpoint})));
}

}  // namespace

bool Snapshot::saves(const Placement& placement) const {
  return placement.owned_end > placement.owned_begin && (placement.is_whole ? rank_ == 0 : placement.is_primary);
}

void Snapshot::add(const std::string& key, DType dtype, const Placement& placement, const Array& owned) {
  checkpoint_bytes_ += static_cast<size_t>(placement.global_shape.numel()) * element_size(dtype);
  if (rank_ != 0 && !saves(placement)) return;
  StoredTensor& tensor = manifest_.tensors[key] = {.dtype = dtype, .shape = placement.global_shape};
  if (!saves(placement)) return;
  if (owned.device().is_meta()) fail("checkpoint: '{}' is on the meta device, which holds no values", key);
  const std::vector<Piece> pieces = placement.is_whole && owned.shape() == tensor.shape
                                        ? std::vector<Piece>{{filled_shape(owned.rank(), 0), owned}}
                                        : pieces_of(placement, owned);
  for (const Piece& piece : pieces) {
    std::string bytes(static_cast<size_t>(piece.values.numel()) * element_size(dtype), '\0');
    read_into(bytes.data(), dtype, piece.values);
    tensor.pieces.push_back({.rank = rank_, .start = piece.start, .shape = piece.values.shape()});
    copies_.push_back({key, tensor.pieces.size() - 1, std::move(bytes)});
  }
}

void Snapshot::add_whole(const std::string& key, const Array& values) {
  add(key, values.dtype(), whole_placement(values.shape()), values);
}

void Snapshot::add_alias(const std::string& alias, const std::string& key) {
  if (rank_ == 0) manifest_.aliases[alias] = key;
}

void Snapshot::mark_parameter(const std::string& key) {
  if (rank_ == 0) manifest_.tensors.at(key).is_parameter = true;
}

const Manifest& Snapshot::write(const std::filesystem::path& folder) {
  if (copies_.empty()) return manifest_;
  SafetensorsHeader header;
  for (const Copy& copy : copies_) {
    const StoredTensor& tensor = manifest_.tensors.at(copy.key);
    const StoredPiece& piece = tensor.pieces[copy.piece];
    header.entries.push_back({piece_name(copy.key, piece), piece.shape, stored_type(tensor.dtype)});
  }
  AtomicFile out(folder / piece_file_name(rank_));
  begin_safetensors(out, "checkpoint", header);
  for (const size_t index : data_order(header.entries)) {
    const Copy copy = std::move(copies_[index]);
    StoredPiece& piece = manifest_.tensors.at(copy.key).pieces[copy.piece];
    piece.block_bytes = block_bytes_for(copy.bytes.size(), checkpoint_bytes_);
    const auto block_bytes = static_cast<size_t>(piece.block_bytes);
    for (size_t at = 0; at < copy.bytes.size(); at += block_bytes) {
      piece.checksums.push_back(checksum_of(std::string_view(copy.bytes).substr(at, block_bytes)));
    }
    out.write(copy.bytes);
    heartbeat();
  }
  out.commit();
  return manifest_;
}

}  // namespace tessera::detail
