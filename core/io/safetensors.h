#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/array/array.h"
#include "core/io/atomic_file.h"
#include "core/io/safetensors_header.h"

namespace tessera::detail {

struct SafetensorsFile {
  std::vector<std::pair<std::string, Array>> arrays;
  std::map<std::string, std::string> metadata;
};

/// Takes arrays on any device and with any strides. Atomic: on failure an earlier file at `path` is unchanged.
void write_safetensors(const std::filesystem::path& path, const SafetensorsFile& file);

/// The order in which entries' data lies in a file. Wider elements come first, which aligns every tensor for readers
/// that map it.
std::vector<size_t> data_order(const std::vector<SafetensorsEntry>& entries);
/// Writes the header, with its offsets filled in. The caller then writes the entries' bytes in `data_order`.
void begin_safetensors(AtomicFile& out, std::string_view where, SafetensorsHeader header);

/// Row-major CPU arrays, in the header's order. I8, I16 and U16 become i32, U32 and U64 i64, and
/// 8-bit floats f32.
SafetensorsFile read_safetensors(const std::filesystem::path& path);

/// Reads parts of a file, as `read_safetensors` would give them. Threads may share a reader.
class SafetensorsReader {
 public:
  /// Validates the whole header against the file's size, and reads no data.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::vector<SafetensorsEntry>& entries() const { return header_.entries; }
  const std::map<std::string, std::string>& metadata() const { return header_.metadata; }
  bool contains(const std::string& name) const { return index_.contains(name); }
  const SafetensorsEntry& entry(const std::string& name) const;

  Array read(const std::string& name) const;
  /// `count` elements from row-major position `first`, as a vector.
  Array read_range(const std::string& name, int64_t first, int64_t count) const;

 private:
  struct CloseFile {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  uint64_t open_file(const std::filesystem::path& path);
  uint64_t read_header_size(uint64_t file_bytes) const;
  void read_bytes(void* out, uint64_t position, uint64_t count) const;
  Array read_elements(const SafetensorsEntry& source, int64_t first, const Shape& shape) const;

  std::string where_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  uint64_t data_start_ = 0;
  SafetensorsHeader header_;
  std::map<std::string, size_t> index_;
};

}  // namespace tessera::detail
