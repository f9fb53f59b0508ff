#include "core/io/safetensors.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <numeric>
#include <span>
#include <system_error>

#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "core/io/file_kind.h"

namespace tessera::detail {
namespace {

static_assert(std::endian::native == std::endian::little,
              "the format is little-endian, and bytes are copied as they are");

constexpr uint64_t prefix_bytes = sizeof(uint64_t);

/// Widens elements that are packed at the start of `data` to fill it. Going backwards overwrites none that is unread.
void widen_in_place(std::byte* data, size_t count, const StoredType& type) {
  const size_t wide_bytes = element_size(type.dtype);
  for (size_t index = count; index-- > 0;) {
    const std::byte* narrow = data + (index * type.bytes);
    if (type.decode != nullptr) {
      const float decoded = type.decode(std::to_integer<uint8_t>(*narrow));
      std::memcpy(data + (index * wide_bytes), &decoded, sizeof(decoded));
      continue;
    }
    const bool negative = type.is_signed && narrow[type.bytes - 1] >= std::byte{0x80};
    int64_t value = negative ? -1 : 0;
    std::memcpy(&value, narrow, type.bytes);
    std::memcpy(data + (index * wide_bytes), &value, wide_bytes);
  }
}

}  // namespace

std::vector<size_t> data_order(const std::vector<SafetensorsEntry>& entries) {
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), size_t{0});
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return entries[a].type.bytes > entries[b].type.bytes; });
  return order;
}

void begin_safetensors(AtomicFile& out, std::string_view where, SafetensorsHeader header) {
  uint64_t end = 0;
  for (const size_t index : data_order(header.entries)) {
    header.entries[index].offset = end;
    end += header.entries[index].stored_bytes();
  }
  const std::string json = format_safetensors_header(where, header);
  const uint64_t json_bytes = json.size();
  out.write({reinterpret_cast<const char*>(&json_bytes), prefix_bytes});
  out.write(json);
}

void write_safetensors(const std::filesystem::path& path, const SafetensorsFile& file) {
  const std::string where = text("save_safetensors: '{}'", path);
  SafetensorsHeader header{.metadata = file.metadata};
  for (const auto& [name, array] : file.arrays) {
    if (!array.defined()) fail("{}: tensor '{}' is undefined", where, name);
    if (array.device().is_meta()) fail("{}: tensor '{}' is on the meta device, which holds no values", where, name);
    header.entries.push_back({name, array.shape(), stored_type(array.dtype())});
  }

  AtomicFile out(path);
  begin_safetensors(out, where, header);
  std::vector<char> staging;
  for (const size_t index : data_order(header.entries)) {
    const Array& array = file.arrays[index].second;
    if (array.numel() == 0) continue;
    staging.resize(array.nbytes());
    read_into(staging.data(), array.dtype(), array);
    out.write({staging.data(), staging.size()});
  }
  out.commit();
}

SafetensorsFile read_safetensors(const std::filesystem::path& path) {
  const SafetensorsReader reader(path);
  SafetensorsFile file{.metadata = reader.metadata()};
  for (const SafetensorsEntry& entry : reader.entries()) file.arrays.emplace_back(entry.name, reader.read(entry.name));
  return file;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : where_(text("load_safetensors: '{}'", path)) {
  const uint64_t file_bytes = open_file(path);
  std::string json(read_header_size(file_bytes), '\0');
  read_bytes(json.data(), prefix_bytes, json.size());
  data_start_ = prefix_bytes + json.size();
  header_ = parse_safetensors_header(where_, json, file_bytes - data_start_);
  for (const SafetensorsEntry& entry : header_.entries) index_.emplace(entry.name, index_.size());
}

/// Returns the file's size.
uint64_t SafetensorsReader::open_file(const std::filesystem::path& path) {
  struct stat status{};
  // Checked before opening, which would wait for ever on a pipe.
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    fail<InputError>("{}: it is {}; give the path of a .safetensors file", where_,
                     S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  }
  file_.reset(std::fopen(path.c_str(), "rbe"));
  if (!file_ || fstat(fileno(file_.get()), &status) != 0) {
    const std::string reason = std::generic_category().message(errno);
    std::error_code not_a_link;
    const std::filesystem::path target = std::filesystem::read_symlink(path, not_a_link);
    if (not_a_link) fail<InputError>("{}: {}", where_, reason);
    fail<InputError>("{}: it is a link to '{}': {}; when copying a folder of links, follow them, as `cp -rL` does",
                     where_, target, reason);
  }
  return static_cast<uint64_t>(status.st_size);
}

uint64_t SafetensorsReader::read_header_size(uint64_t file_bytes) const {
  std::string start(std::min<uint64_t>(file_bytes, file_kind_bytes), '\0');
  read_bytes(start.data(), 0, start.size());
  if (file_bytes <= prefix_bytes) {
    fail<InputError>("{}: it has only {} bytes; the file is truncated, so copy or download it again", where_,
                     file_bytes);
  }
  uint64_t size = 0;
  std::memcpy(&size, start.data(), prefix_bytes);
  const bool opens_object = start[prefix_bytes] == '{';
  if (!opens_object || size > max_safetensors_header_bytes) {
    const std::string kind = describe(file_kind(start),
                                      "convert it in Python with safetensors.torch.save_file(torch.load(path), "
                                      "'model.safetensors')");
    if (!kind.empty()) fail<InputError>("{}: it is {}", where_, kind);
    if (!opens_object) fail<InputError>("{}: it is not a safetensors file, whose ninth byte is '{{'", where_);
    fail<InputError>("{}: its header claims {} bytes; the format allows {}", where_, size,
                     max_safetensors_header_bytes);
  }
  if (size > file_bytes - prefix_bytes) {
    fail<InputError>(
        "{}: its header claims {} bytes, but only {} follow; the file is truncated, so copy or download it again",
        where_, size, file_bytes - prefix_bytes);
  }
  return size;
}

void SafetensorsReader::read_bytes(void* out, uint64_t position, uint64_t count) const {
  for (uint64_t done = 0; done < count;) {
    const ssize_t got = pread(fileno(file_.get()), static_cast<std::byte*>(out) + done, count - done,
                              static_cast<off_t>(position + done));
    if (got > 0) {
      done += static_cast<uint64_t>(got);
    } else if (got == 0) {
      fail<InputError>("{}: it has no byte {}; the file was truncated while open", where_, position + done);
    } else if (errno != EINTR) {
      fail<InputError>("{}: {} at byte {}", where_, std::generic_category().message(errno), position + done);
    }
  }
}

const SafetensorsEntry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = index_.find(name);
  if (found == index_.end()) fail<InputError>("{}: none of its {} tensors is named '{}'", where_, index_.size(), name);
  return header_.entries[found->second];
}

Array SafetensorsReader::read(const std::string& name) const {
  const SafetensorsEntry& source = entry(name);
  return read_elements(source, 0, source.shape);
}

Array SafetensorsReader::read_range(const std::string& name, int64_t first, int64_t count) const {
  const SafetensorsEntry& source = entry(name);
  if (first < 0 || count < 0 || count > source.shape.numel() - first) {
    fail<InputError>("{}: {} elements from position {} do not lie within tensor '{}' of shape {}", where_, count, first,
                     name, source.shape);
  }
  return read_elements(source, first, {count});
}

Array SafetensorsReader::read_elements(const SafetensorsEntry& source, int64_t first, const Shape& shape) const {
  const StoredType& type = source.type;
  Array array = Array::empty(shape, type.dtype, Device::cpu());
  auto* data = array.data<std::byte>();
  const auto count = static_cast<size_t>(array.numel());
  read_bytes(data, data_start_ + source.offset + (static_cast<uint64_t>(first) * type.bytes), count * type.bytes);
  if (type.bytes < element_size(type.dtype)) widen_in_place(data, count, type);
  const auto is_negative = [](int64_t value) { return value < 0; };
  if (type.name == "U64" && std::ranges::any_of(std::span(array.data<int64_t>(), count), is_negative)) {
    fail<InputError>("{}: tensor {} has a U64 value of 2^63 or more, which no dtype here can hold", where_,
                     shown(source.name));
  }
  if (type.dtype == DType::boolean) {
    // Kernels assume that a bool is 0 or 1.
    for (std::byte& value : std::span(data, count)) value = std::min(value, std::byte{1});
  }
  return array;
}

}  // namespace tessera::detail
