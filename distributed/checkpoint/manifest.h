#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"
#include "core/shape.h"

// What a checkpoint holds, and where. docs/checkpoints.md describes the format.
namespace tessera::detail {

constexpr int64_t checkpoint_version = 1;
constexpr std::string_view manifest_name = "manifest.json";

/// A checkpoint's files are not as they were written, so an earlier one is worth trying.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

/// A box of a tensor, row-major in one rank's file.
struct StoredPiece {
  int64_t rank = 0;
  Shape start;
  Shape shape;
  int64_t block_bytes = 0;
  std::vector<uint32_t> checksums{};  ///< One per block, so that a part can be read and checked alone.
};

struct StoredTensor {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<StoredPiece> pieces{};
  bool is_parameter = false;  ///< Or the average of one. Unlike a buffer, such as a mask, it has no use for infinities.
};

struct Manifest {
  int64_t step = 0;
  int64_t ranks = 1;
  std::optional<double> score{};
  std::optional<bool> higher_is_better{};  ///< Unset in a checkpoint that does not say.
  std::map<std::string, std::string> metadata{};
  std::map<std::string, std::string> kinds{};     ///< By the name that something was added under.
  std::map<std::string, StoredTensor> tensors{};  ///< By "name/key".
  std::map<std::string, std::string> aliases{};   ///< The further keys of tied tensors.
};

uint32_t checksum_of(std::string_view bytes);

/// A manifest holds no paths: it names files by rank, and the tensors in them by key and position.
std::string piece_file_name(int64_t rank);
std::string piece_name(const std::string& key, const StoredPiece& piece);

std::string format_manifest(const Manifest& manifest);
/// Checks everything that needs no other file, except `require_complete`.
Manifest read_manifest(const std::filesystem::path& file);
/// Checks that each tensor's pieces cover it exactly once.
void require_complete(const Manifest& manifest, const std::filesystem::path& checkpoint);

}  // namespace tessera::detail
