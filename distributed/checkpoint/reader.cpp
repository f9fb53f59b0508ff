#include "distributed/checkpoint/reader.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/array/array_ops.h"
#include "core/dispatch/heartbeat.h"
#include "core/errors/fail.h"
#include "distributed/checkpoint/parts.h"

namespace tessera::detail {
namespace {

/// Well below the usual limit on a process's descriptors, which several ranks may share.
constexpr size_t max_open_files = 64;

template <class Map>
void add_keys(const Map& map, const std::string& prefix, std::set<std::string>& keys) {
  for (auto entry = map.lower_bound(prefix); entry != map.end() && entry->first.starts_with(prefix); ++entry) {
    keys.insert(entry->first.substr(prefix.size()));
  }
}

/// Tells a checkpoint that has been pruned from a damaged one.
void require_present(const std::filesystem::path& checkpoint) {
  if (std::error_code error; std::filesystem::exists(checkpoint, error) || error) return;
  fail<DamagedCheckpoint>("checkpoint: '{}' does not exist; if a running job has just deleted it, take a newer one",
                          checkpoint);
}

Manifest manifest_of(const std::filesystem::path& checkpoint) {
  std::error_code error;
  if (!std::filesystem::exists(checkpoint / manifest_name, error) && !error) {
    require_present(checkpoint);
    fail<DamagedCheckpoint>("checkpoint: '{}' has no {}, so it is damaged or is not one step's folder", checkpoint,
                            manifest_name);
  }
  Manifest manifest = read_manifest(checkpoint / manifest_name);
  require_complete(manifest, checkpoint);
  return manifest;
}

}  // namespace

CheckpointReader::CheckpointReader(std::filesystem::path checkpoint)
    : path_(std::move(checkpoint)), manifest_(manifest_of(path_)) {}

void CheckpointReader::hold_files() {
  for (int64_t rank = 0; rank < std::min<int64_t>(manifest_.ranks, max_open_files); ++rank) {
    try {
      files_.try_emplace(rank, path_ / piece_file_name(rank));
    } catch (const InputError&) {
      continue;  // A rank may have no file. One that is needed is reported when it is read.
    }
  }
}

dist::CheckpointInfo CheckpointReader::info() const {
  return {.path = path_,
          .step = manifest_.step,
          .score = manifest_.score,
          .metadata = manifest_.metadata,
          .bytes_read = bytes_read_};
}

std::string CheckpointReader::where(const std::string& name) const {
  return text("checkpoint: '{}' in '{}'", name, path_);
}

void CheckpointReader::require(const std::string& name, std::string_view kind) const {
  const auto found = manifest_.kinds.find(name);
  if (found == manifest_.kinds.end()) {
    std::vector<std::string> names;
    names.reserve(manifest_.kinds.size());
    for (const auto& entry : manifest_.kinds) names.push_back(shown(entry.first));
    fail<InputError>("{} is missing; the checkpoint holds {:.1000}", where(name),
                     fmt::to_string(fmt::join(names, ", ")));
  }
  if (found->second != kind) {
    fail<InputError>("{} is of the kind {}, not \"{}\"", where(name), shown(found->second), kind);
  }
}

std::set<std::string> CheckpointReader::keys_under(const std::string& prefix) const {
  std::set<std::string> keys;
  add_keys(manifest_.tensors, prefix, keys);
  add_keys(manifest_.aliases, prefix, keys);
  return keys;
}

bool CheckpointReader::contains(const std::string& key) const {
  return manifest_.tensors.contains(key) || manifest_.aliases.contains(key);
}

const std::string& CheckpointReader::resolve(const std::string& key) const {
  const auto alias = manifest_.aliases.find(key);
  const auto found = manifest_.tensors.find(alias == manifest_.aliases.end() ? key : alias->second);
  if (found == manifest_.tensors.end()) fail<InputError>("{} is missing", where(key));
  return found->first;
}

const StoredTensor& CheckpointReader::tensor(const std::string& key) const {
  return manifest_.tensors.at(resolve(key));
}

Array CheckpointReader::read(const std::string& key, const Placement& placement) {
  const StoredTensor& stored = tensor(key);
  if (stored.shape != placement.global_shape) {
    fail<InputError>("{} has shape {}; it must be {}", where(key), stored.shape, placement.global_shape);
  }
  const Array owned = host_part(placement, stored.dtype);
  const std::vector<Piece> wanted = pieces_of(placement, owned);
  for (const StoredPiece& piece : stored.pieces) {
    const int64_t block_size = piece.block_bytes / static_cast<int64_t>(element_size(stored.dtype));
    Array block;
    int64_t block_start = 0;
    for (Run run : runs_from(piece.start, piece.shape, wanted)) {
      while (run.count > 0) {
        if (!block.defined() || run.source >= block_start + block.numel()) {
          block_start = run.source / block_size * block_size;
          block = read_block(resolve(key), piece, block_start, block_size);
        }
        const int64_t count = std::min(run.count, block_start + block.numel() - run.source);
        copy_run(owned, block, {.source = run.source - block_start, .target = run.target, .count = count});
        run = {.source = run.source + count, .target = run.target + count, .count = run.count - count};
      }
    }
  }
  return owned;
}

Array CheckpointReader::read_whole(const std::string& key) {
  const StoredTensor& stored = tensor(key);
  // Here the manifest alone gives the size, so no memory is taken until the files bear it out.
  for (const StoredPiece& piece : stored.pieces) file_of(resolve(key), piece);
  return reshape(read(key, whole_placement(stored.shape)), stored.shape);
}

const SafetensorsReader& CheckpointReader::file_of(const std::string& key, const StoredPiece& piece) {
  if (files_.size() == max_open_files && !files_.contains(piece.rank)) files_.clear();
  try {
    const std::string file_name = piece_file_name(piece.rank);
    const SafetensorsReader& file = files_.try_emplace(piece.rank, path_ / file_name).first->second;
    const SafetensorsEntry& entry = file.entry(piece_name(key, piece));
    if (entry.shape != piece.shape || entry.type.name != stored_type(tensor(key).dtype).name) {
      fail<InputError>("{} and the manifest disagree about {}", file_name, shown(entry.name));
    }
    return file;
  } catch (const InputError& error) {
    require_present(path_);
    fail<DamagedCheckpoint>("checkpoint: '{}' is damaged: {}", path_, error.what());
  }
}

Array CheckpointReader::read_block(const std::string& key, const StoredPiece& piece, int64_t first, int64_t count) {
  const SafetensorsReader& file = file_of(key, piece);
  try {
    Array block = file.read_range(piece_name(key, piece), first, std::min(count, piece.shape.numel() - first));
    bytes_read_ += static_cast<int64_t>(block.nbytes());
    heartbeat();
    if (checksum_of({block.data<char>(), block.nbytes()}) != piece.checksums.at(static_cast<size_t>(first / count))) {
      fail<InputError>("block {} of {} in {} fails its checksum", first / count, shown(key),
                       piece_file_name(piece.rank));
    }
    return block;
  } catch (const InputError& error) {
    fail<DamagedCheckpoint>("checkpoint: '{}' is damaged: {}", path_, error.what());
  }
}

}  // namespace tessera::detail
