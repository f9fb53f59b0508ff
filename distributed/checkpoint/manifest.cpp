#include "distributed/checkpoint/manifest.h"

#include <zlib.h>

#include <bit>
#include <charconv>
#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include <fmt/ranges.h>
#include "core/array/geometry.h"
#include "core/errors/fail.h"
#include "core/io/file_kind.h"
#include "core/io/safetensors_header.h"
#include "core/portable/philox.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;
using Strings = std::map<std::string, std::string>;

constexpr const char* format_name = "tessera-checkpoint";
constexpr size_t max_manifest_bytes = 100'000'000;
constexpr int max_depth = 16;
constexpr int max_numbers_in_a_row = 1000;
constexpr int64_t max_ranks = int64_t{1} << 20;
constexpr int64_t max_integer = std::numeric_limits<int64_t>::max();
constexpr size_t checksum_digits = 8;

std::string hex(uint32_t checksum) { return text("{:08x}", checksum); }
Json to_list(const Shape& shape) { return std::vector<int64_t>(shape.begin(), shape.end()); }

/// The manifest is well-formed JSON, but not what the format says.
[[noreturn]] void refuse(const std::string& problem) { throw DamagedCheckpoint(problem); }

int64_t to_integer(const Json& value, std::string_view name, int64_t least, int64_t most) {
  if (!value.is_number_unsigned() || std::cmp_less(value.get<uint64_t>(), least) ||
      std::cmp_greater(value.get<uint64_t>(), most)) {
    refuse(text("\"{}\" must be a whole number from {} to {}", name, least, most));
  }
  return value.get<int64_t>();
}

const Json& member(const Json& object, const char* name, Json::value_t type) {
  const auto found = object.find(name);
  if (found == object.end() || found->type() != type) refuse(text("it has no {} \"{}\"", Json(type).type_name(), name));
  return *found;
}

int64_t integer_member(const Json& object, const char* name, int64_t least, int64_t most) {
  return to_integer(member(object, name, Json::value_t::number_unsigned), name, least, most);
}

std::string string_member(const Json& object, const char* name) { return member(object, name, Json::value_t::string); }

std::optional<bool> optional_flag(const Json& object, const char* name) {
  if (!object.contains(name)) return {};
  return member(object, name, Json::value_t::boolean).get<bool>();
}

Strings strings_member(const Json& object, const char* name) {
  Strings strings;
  for (const auto& [key, value] : member(object, name, Json::value_t::object).items()) {
    if (!value.is_string()) refuse(text("\"{}\" must map strings to strings", name));
    strings[key] = value;
  }
  return strings;
}

Shape shape_member(const Json& object, const char* name) {
  Shape shape;
  for (const Json& size : member(object, name, Json::value_t::array)) {
    shape.push_back(to_integer(size, name, 0, max_integer));
  }
  return shape;
}

DType to_dtype(const std::string& name) {
  for (const DType dtype : all_dtypes) {
    if (stored_type(dtype).name == name) return dtype;
  }
  refuse(text("{} is not a dtype", shown(name)));
}

template <class T, class... Base>
T to_number(std::string_view digits, std::string_view name, Base... base) {
  T number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  if (error != std::errc() || end != digits.data() + digits.size()) refuse(text("\"{}\" is not a number", name));
  return number;
}

StoredPiece to_piece(const Json& object, const StoredTensor& tensor, int64_t ranks) {
  StoredPiece piece{.rank = integer_member(object, "rank", 0, ranks - 1),
                    .start = shape_member(object, "start"),
                    .shape = shape_member(object, "shape"),
                    .block_bytes = integer_member(object, "block_bytes", sizeof(double), max_integer)};
  bool is_inside = piece.start.size() == tensor.shape.size() && piece.shape.size() == tensor.shape.size();
  for (int dim = 0; is_inside && dim < tensor.shape.size(); ++dim) {
    is_inside = piece.shape[dim] > 0 && piece.shape[dim] <= tensor.shape[dim] - piece.start[dim];
  }
  if (!is_inside) refuse(text("a piece of {} at {} does not lie within {}", piece.shape, piece.start, tensor.shape));
  if (!std::has_single_bit(static_cast<uint64_t>(piece.block_bytes))) refuse("\"block_bytes\" must be a power of two");

  const int64_t bytes = piece.shape.numel() * static_cast<int64_t>(element_size(tensor.dtype));
  const auto blocks = static_cast<size_t>(((bytes - 1) / piece.block_bytes) + 1);
  const std::string digits = string_member(object, "crc32");
  if (digits.size() != blocks * checksum_digits)
    refuse(text("the piece at {} needs {} checksums", piece.start, blocks));
  for (size_t at = 0; at < digits.size(); at += checksum_digits) {
    piece.checksums.push_back(to_number<uint32_t>(std::string_view(digits).substr(at, checksum_digits), "crc32", 16));
  }
  return piece;
}

StoredTensor to_tensor(const std::string& key, const Json& object, int64_t ranks) {
  try {
    StoredTensor tensor{.dtype = to_dtype(string_member(object, "dtype")),
                        .shape = shape_member(object, "shape"),
                        .is_parameter = optional_flag(object, "parameter").value_or(false)};
    check_shape("its shape", tensor.shape, tensor.dtype);
    for (const Json& piece : member(object, "pieces", Json::value_t::array)) {
      tensor.pieces.push_back(to_piece(piece, tensor, ranks));
    }
    return tensor;
  } catch (const Error& error) {
    refuse(text("tensor {}: {}", shown(key), error.what()));
  }
}

Manifest to_manifest(const Json& root) {
  Manifest manifest{.step = integer_member(root, "step", 0, max_integer),
                    .ranks = integer_member(root, "ranks", 1, max_ranks),
                    .higher_is_better = optional_flag(root, "higher_is_better"),
                    .metadata = strings_member(root, "metadata"),
                    .kinds = strings_member(root, "kinds"),
                    .aliases = strings_member(root, "aliases")};
  if (root.contains("score")) manifest.score = to_number<double>(string_member(root, "score"), "score");
  if (manifest.score && std::isnan(*manifest.score)) refuse("\"score\" is not a number");
  for (const auto& [key, tensor] : member(root, "tensors", Json::value_t::object).items()) {
    manifest.tensors[key] = to_tensor(key, tensor, manifest.ranks);
  }
  for (const auto& [alias, key] : manifest.aliases) {
    if (manifest.tensors.contains(alias) || !manifest.tensors.contains(key)) {
      refuse(text("{} cannot be an alias of {}", shown(alias), shown(key)));
    }
  }
  return manifest;
}

/// The parser has no such limits. Printing a tree, as its checksum needs, is recursive, and a parsed list of numbers
/// takes many times the memory of its text.
void require_modest(std::string_view json) {
  int depth = 0;
  int commas_in_a_row = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == '"' || letter == '{') commas_in_a_row = 0;
    if (letter == ',' && ++commas_in_a_row > max_numbers_in_a_row) {
      refuse(text("it has a list of over {} numbers", max_numbers_in_a_row));
    }
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > max_depth) refuse(text("it nests over {} deep", max_depth));
  }
}

Json read_json(const std::filesystem::path& file) {
  std::error_code error;
  // This also fails for a pipe, which opening would wait on for ever.
  const uintmax_t size = std::filesystem::file_size(file, error);
  if (error) refuse(error.message());
  if (size > max_manifest_bytes) refuse(text("it has {} bytes; the format allows {}", size, max_manifest_bytes));
  std::string json(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(json.data(), static_cast<std::streamsize>(size))) {
    refuse("it cannot be read");
  }
  if (const std::string kind = describe(file_kind(json), "pass a checkpoint that Tessera wrote"); !kind.empty()) {
    refuse("it is " + kind);
  }
  require_modest(json);
  Json root = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (!root.is_object()) refuse("it is not a JSON object");
  return root;
}

/// A box's signature is the product over dimensions of h(end) - h(start), for a hash h. Signatures add up as volumes
/// do, but a hole cannot make up for an overlap elsewhere, and no pairs of boxes need comparing.
uint64_t signature_of(const Shape& start, const Shape& shape) {
  uint64_t product = 1;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const auto hash = [&](int64_t position) {
      return fold_in(static_cast<uint64_t>(dim), static_cast<uint64_t>(position));
    };
    product *= hash(start[dim] + shape[dim]) - hash(start[dim]);
  }
  return product;
}

}  // namespace

uint32_t checksum_of(std::string_view bytes) {
  return static_cast<uint32_t>(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

std::string piece_file_name(int64_t rank) { return text("rank-{:05}.safetensors", rank); }

std::string piece_name(const std::string& key, const StoredPiece& piece) {
  return fmt::format("{}@{}", key, fmt::join(piece.start.begin(), piece.start.end(), ","));
}

std::string format_manifest(const Manifest& manifest) {
  Json root{{"format", format_name},       {"version", checkpoint_version}, {"step", manifest.step},
            {"ranks", manifest.ranks},     {"metadata", manifest.metadata}, {"kinds", manifest.kinds},
            {"aliases", manifest.aliases}, {"tensors", Json::object()}};
  // As a string, so that infinities fit and the checksum does not depend on how a library prints numbers.
  if (manifest.score) root["score"] = text("{}", *manifest.score);
  if (manifest.higher_is_better) root["higher_is_better"] = *manifest.higher_is_better;
  for (const auto& [key, tensor] : manifest.tensors) {
    Json pieces = Json::array();
    for (const StoredPiece& piece : tensor.pieces) {
      std::string digits;
      for (const uint32_t checksum : piece.checksums) digits += hex(checksum);
      pieces.push_back({{"rank", piece.rank},
                        {"start", to_list(piece.start)},
                        {"shape", to_list(piece.shape)},
                        {"block_bytes", piece.block_bytes},
                        {"crc32", digits}});
    }
    root["tensors"][key] = {
        {"dtype", stored_type(tensor.dtype).name}, {"shape", to_list(tensor.shape)}, {"pieces", std::move(pieces)}};
    if (tensor.is_parameter) root["tensors"][key]["parameter"] = true;
  }
  std::string json;
  try {
    root["crc32"] = hex(checksum_of(root.dump()));
    json = root.dump() + '\n';
  } catch (const Json::type_error&) {
    fail<InputError>("checkpoint: names, keys and metadata must be valid UTF-8");
  }
  if (json.size() > max_manifest_bytes) {
    fail(
        "checkpoint: the manifest would have {} bytes; the format allows {}; a larger bucket size or a smaller ZeRO "
        "group cuts the tensors into fewer pieces",
        json.size(), max_manifest_bytes);
  }
  return json;
}

Manifest read_manifest(const std::filesystem::path& file) {
  try {
    Json root = read_json(file);
    if (string_member(root, "format") != format_name) refuse(text("its format is not \"{}\"", format_name));
    const int64_t version = integer_member(root, "version", 1, max_integer);
    const std::string stated = string_member(root, "crc32");
    root.erase("crc32");
    const bool is_intact = stated == hex(checksum_of(root.dump()));
    if (version > checkpoint_version) {
      const std::string newer =
          text("format version {}, and this release reads up to version {}", version, checkpoint_version);
      if (is_intact) fail<InputError>("checkpoint: '{}' has {}; use a newer release of Tessera", file, newer);
      refuse("it fails its checksum and claims " + newer);
    }
    if (!is_intact) refuse("it fails its checksum");
    return to_manifest(root);
  } catch (const DamagedCheckpoint& error) {
    fail<DamagedCheckpoint>("checkpoint: '{}' is damaged: {}", file, error.what());
  }
}

void require_complete(const Manifest& manifest, const std::filesystem::path& checkpoint) {
  for (const auto& [key, tensor] : manifest.tensors) {
    int64_t uncovered = tensor.shape.numel();
    uint64_t signature = signature_of(filled_shape(tensor.shape.size(), 0), tensor.shape);
    for (const StoredPiece& piece : tensor.pieces) {
      uncovered -= piece.shape.numel();
      signature -= signature_of(piece.start, piece.shape);
      if (uncovered < 0) break;
    }
    if (uncovered != 0 || signature != 0) {
      fail<DamagedCheckpoint>("checkpoint: '{}' is damaged: the pieces of {} do not cover its shape {} exactly once",
                              checkpoint, shown(key), tensor.shape);
    }
  }
}

}  // namespace tessera::detail
