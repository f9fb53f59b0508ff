#include "data/codecs/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "core/array/geometry.h"
#include "core/errors/fail.h"
#include "core/io/file_kind.h"
#include "core/io/safetensors_header.h"

namespace tessera::detail {
namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";

struct NpyType {
  std::string_view code;  ///< A kind and a size in bytes.
  DType dtype;

  size_t bytes() const { return code[1] - '0'; }
};

/// The first row with a dtype holds it exactly, and any later ones are widened to it.
constexpr auto npy_types = std::to_array<NpyType>({{"f8", DType::f64},
                                                   {"f4", DType::f32},
                                                   {"f2", DType::f16},
                                                   {"i8", DType::i64},
                                                   {"i4", DType::i32},
                                                   {"u1", DType::u8},
                                                   {"b1", DType::boolean},
                                                   {"i1", DType::i32},
                                                   {"i2", DType::i32},
                                                   {"u2", DType::i32},
                                                   {"u4", DType::i64},
                                                   {"u8", DType::i64}});

struct NpyHeader {
  std::optional<std::string> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

/// Reads a Python literal such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
class NpyHeaderParser {
 public:
  NpyHeaderParser(std::string_view literal, const std::string& label) : rest_(literal), label_(label) {}

  NpyHeader parse() {
    NpyHeader header;
    expect("{");
    items_until("}", [&] {
      const std::string key = string();
      expect(":");
      if (key == "descr" && !header.descr) {
        if (take("[")) {
          fail<InputError>("{} holds records with named fields; save each field as an array of its own", label_);
        }
        header.descr = string();
      } else if (key == "fortran_order" && !header.fortran_order) {
        header.fortran_order = take("True");
        if (!*header.fortran_order) expect("False");
      } else if (key == "shape" && !header.shape) {
        header.shape = shape();
      } else {
        refuse(text("the key {} is unknown or repeated", shown(key)));
      }
    });
    skip_spaces();
    if (!rest_.empty()) refuse("there is text after its end");
    if (!header.descr || !header.fortran_order || !header.shape) refuse("it lacks descr, fortran_order or shape");
    return header;
  }

 private:
  [[noreturn]] void refuse(const std::string& problem) const {
    fail<InputError>("{} has a damaged header ({}); save or copy the file again", label_, problem);
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse(text("{} is expected at {}", token, shown(std::string(rest_.substr(0, 20)))));
  }

  template <class Item>
  void items_until(std::string_view end, const Item& item) {
    while (!take(end)) {
      item();
      if (!take(",")) return expect(end);
    }
  }

  std::string string() {
    const std::string_view quote = take("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    std::string value(rest_.substr(0, rest_.find(quote)));
    rest_.remove_prefix(value.size());
    expect(quote);
    return value;
  }

  Shape shape() {
    Shape sizes;
    expect("(");
    items_until(")", [&] {
      int64_t size = 0;
      const auto [stop, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) refuse("a size is not a count");
      rest_.remove_prefix(stop - rest_.data());
      take("L");  // Python 2 marks long integers.
      if (sizes.size() == Shape::max_rank) {
        fail<InputError>("{} has more than {} dimensions; reshape the array before saving it", label_, Shape::max_rank);
      }
      sizes.push_back(size);
    });
    return sizes;
  }

  std::string_view rest_;
  const std::string& label_;
};

NpyType type_named(std::string_view descr, const std::string& label) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  for (const NpyType& type : npy_types) {
    if (type.code == code) return type;
  }
  const auto kind_is = [&](std::string_view kinds) { return code.find_first_of(kinds) == 0; };
  const char* held = kind_is("O")    ? "Python objects, which only running the file's pickled code could restore"
                     : kind_is("US") ? "text"
                     : kind_is("Mm") ? "dates or durations"
                     : kind_is("c")  ? "complex numbers"
                                     : "a type that Tessera lacks";
  fail<InputError>("{} holds {} (dtype {}); convert the array to real numbers with astype, and save it again", label,
                   held, shown(std::string(descr)));
}

[[noreturn]] void fail_truncated_npy(const InputFile& file) {
  fail<InputError>("{} ends after {} bytes; the file is truncated, so copy or download it again", file.label,
                   file.bytes);
}

/// Leaves the file at the first value, and subtracts what it has read from `bytes_left`.
NpyHeader read_npy_header(const InputFile& file, int64_t& bytes_left) {
  const auto next = [&](int64_t count) {
    if (count > bytes_left) fail_truncated_npy(file);
    bytes_left -= count;
    return read_start(file, count);
  };
  std::string start = next(std::min<int64_t>(bytes_left, npy_magic.size()));
  if (!npy_magic.starts_with(start)) {
    start += next(std::min<int64_t>(bytes_left, file_kind_bytes));
    const FileKind kind = file_kind(start);
    const std::string known =
        describe(kind, kind == FileKind::zip ? "read an .npz file with load_npz" : "save the array with numpy.save");
    fail<InputError>("{} is {}", file.label, known.empty() ? "not a .npy file, which starts with \\x93NUMPY" : known);
  }
  const std::string version = next(2);
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    fail<InputError>("{} has version {}.{} of the .npy format; Tessera reads 1.0, 2.0 and 3.0", file.label,
                     static_cast<uint8_t>(version[0]), static_cast<uint8_t>(version[1]));
  }
  const std::string length_bytes = next(version[0] == 1 ? 2 : 4);
  uint32_t length = 0;
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  if (length > max_npy_header_bytes) {
    fail<InputError>(
        "{} has a header of {} bytes, and an array of numbers needs under {}; it is damaged or holds records",
        file.label, length, max_npy_header_bytes);
  }
  return NpyHeaderParser(next(length), file.label).parse();
}

/// The stored elements are packed at the start of the array. Going backwards overwrites none that is unread.
template <class Stored, class Wide>
void widen_npy(const Array& values) {
  for (int64_t index = values.numel(); index-- > 0;) {
    Stored stored{};
    std::memcpy(&stored, values.data<char>() + index * sizeof stored, sizeof stored);
    values.data<Wide>()[index] = stored;  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
  }
}

void decode_npy(const Array& values, const NpyType& type, bool is_big_endian, const std::string& label) {
  const std::span bytes(values.data<uint8_t>(), values.numel() * type.bytes());
  if (is_big_endian) {
    for (auto at = bytes.begin(); at != bytes.end(); at += type.bytes()) std::reverse(at, at + type.bytes());
  }
  if (type.code == "i1") widen_npy<int8_t, int32_t>(values);
  if (type.code == "i2") widen_npy<int16_t, int32_t>(values);
  if (type.code == "u2") widen_npy<uint16_t, int32_t>(values);
  if (type.code == "u4") widen_npy<uint32_t, int64_t>(values);
  if (type.code == "b1") {
    for (uint8_t& byte : bytes) byte = std::min<uint8_t>(byte, 1);
  }
  if (type.code != "u8") return;
  for (const int64_t value : std::span(values.data<int64_t>(), values.numel())) {
    if (value >= 0) continue;
    fail<InputError>("{} holds the uint64 value {}, which is too large for i64; save the array as float64", label,
                     static_cast<uint64_t>(value));
  }
}

}  // namespace

Array read_npy(const InputFile& file) {
  int64_t bytes_left = file.bytes;
  const NpyHeader header = read_npy_header(file, bytes_left);
  const NpyType type = type_named(*header.descr, file.label);
  const Shape& shape = *header.shape;
  try {
    check_shape("load_npy", shape, type.dtype);
  } catch (const Error&) {
    fail<InputError>("{} has a damaged header (the shape {} is too large); save or copy the file again", file.label,
                     shape);
  }
  const auto bytes = static_cast<int64_t>(shape.numel() * type.bytes());
  if (bytes > bytes_left) fail_truncated_npy(file);
  if (bytes < bytes_left) {
    fail<InputError>("{} has {} bytes after its {} array; to keep several arrays in one file, use numpy.savez",
                     file.label, bytes_left - bytes, shape);
  }

  Shape order;
  for (int dim = 0; dim < shape.size(); ++dim) order.push_back(*header.fortran_order ? shape.size() - 1 - dim : dim);
  Array values = Array::empty_strided(shape, strides_in_order(shape, order), type.dtype, Device::cpu());
  if (bytes > 0) file.read(values.data<char>(), bytes);
  decode_npy(values, type, header.descr->starts_with('>'), file.label);
  return values;
}

std::string npy_header(const Shape& shape, DType dtype) {
  const auto* type = std::find_if(npy_types.begin(), npy_types.end(), [&](auto row) { return row.dtype == dtype; });
  if (type == npy_types.end()) fail_unsupported("save_npy", dtype);
  std::string sizes;
  for (const int64_t size : shape) sizes += text("{}{}", sizes.empty() ? "" : ", ", size);
  std::string literal = text("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                             type->bytes() == 1 ? '|' : '<', type->code, sizes, shape.size() == 1 ? "," : "");
  constexpr size_t alignment = 64;
  constexpr size_t prefix_bytes = npy_magic.size() + 4;
  literal.append(alignment - 1 - (prefix_bytes + literal.size()) % alignment, ' ').push_back('\n');
  const std::string version_and_length{1, 0, static_cast<char>(literal.size() % 256),
                                       static_cast<char>(literal.size() / 256)};
  return std::string(npy_magic) + version_and_length + literal;
}

}  // namespace tessera::detail
