#include "core/io/safetensors_header.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

constexpr std::string_view metadata_key = "__metadata__";
/// Tensors and metadata together. Each takes several times its text in memory, which the format's limit alone would let
/// grow to a gigabyte.
constexpr size_t max_names = 200'000;
constexpr size_t max_fields = 100;

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// A sign, an exponent and a mantissa, with subnormals. The 8-bit types differ in which patterns are not finite.
float finite_float8(uint8_t bits, unsigned mantissa_bits, int bias) {
  const unsigned one = 1U << mantissa_bits;
  const unsigned exponent = (bits & 0x7fU) >> mantissa_bits;
  const unsigned significand = (bits & (one - 1)) + (exponent > 0 ? one : 0);
  const int power = static_cast<int>(std::max(exponent, 1U)) - bias - static_cast<int>(mantissa_bits);
  return std::ldexp(static_cast<float>(significand), power) * (bits >= 0x80 ? -1.0F : 1.0F);
}

float from_e4m3(uint8_t bits) { return (bits & 0x7fU) == 0x7f ? not_a_number : finite_float8(bits, 3, 7); }
float from_e4m3_fnuz(uint8_t bits) { return bits == 0x80 ? not_a_number : finite_float8(bits, 3, 8); }
float from_e5m2_fnuz(uint8_t bits) { return bits == 0x80 ? not_a_number : finite_float8(bits, 2, 16); }

float from_e5m2(uint8_t bits) {
  const float value = finite_float8(bits, 2, 15);
  if ((bits & 0x7fU) == 0x7c) return value * std::numeric_limits<float>::infinity();
  return (bits & 0x7fU) > 0x7c ? not_a_number : value;
}

/// The types of the format that are no dtype here, and the dtype that each is read as.
constexpr auto widened_types = std::to_array<StoredType>({
    {"I8", DType::i32, 1, true},
    {"I16", DType::i32, 2, true},
    {"U16", DType::i32, 2, false},
    {"U32", DType::i64, 4, false},
    {"U64", DType::i64, 8, false},
    {"F8_E4M3", DType::f32, 1, true, from_e4m3},
    {"F8_E5M2", DType::f32, 1, true, from_e5m2},
    {"F8_E4M3FNUZ", DType::f32, 1, true, from_e4m3_fnuz},
    {"F8_E5M2FNUZ", DType::f32, 1, true, from_e5m2_fnuz},
});

/// Every type that can be read. The dtypes come first, so a dtype wins over a widened type of the same name.
const std::vector<StoredType>& stored_types() {
  static const std::vector<StoredType> types = [] {
    std::vector<StoredType> all;
    for (const DType dtype : all_dtypes) all.push_back(stored_type(dtype));
    all.insert(all.end(), widened_types.begin(), widened_types.end());
    return all;
  }();
  return types;
}

void check_name_count(std::string_view where, size_t count) {
  if (count <= max_names) return;
  fail<InputError>("{}: it has over {} tensors and metadata keys; split it into several files", where, max_names);
}

/// Follows the parser's events and builds no tree, so it sees repeated keys and stops at the first value out of place,
/// however deep or long the rest is. The levels are the header, a tensor or the metadata, and a list of sizes.
class HeaderParser final : public Json::json_sax_t {
 public:
  explicit HeaderParser(std::string_view where) : where_(where) {}

  SafetensorsHeader take() { return std::move(header_); }

  bool start_object(size_t /*size*/) override { return ++depth_ <= 2 || refuse("a nested object"); }

  bool key(std::string& key) override {
    if (depth_ == 1) {
      name_ = key;
      fields_.clear();
      if (!names_.insert(key).second) fail<InputError>("{}: the header names {} twice", where_, shown(key));
    } else {
      field_ = key;
      if (!fields_.insert(key).second) fail<InputError>("{}: {} has {} twice", where_, shown(name_), shown(key));
    }
    if (depth_ == 1 ? key != metadata_key : name_ == metadata_key) check_name_count(where_, ++name_count_);
    if (name_ != metadata_key && fields_.size() > max_fields) return refuse(text("over {} fields", max_fields));
    return true;
  }

  bool string(std::string& value) override {
    if (depth_ != 2) return refuse("a string");
    strings_[field_] = std::move(value);
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (depth_ != 2 || name_ == metadata_key) return refuse(depth_ == 3 ? "a nested list" : "a list");
    ++depth_;
    lists_.emplace(field_, Shape());
    return true;
  }

  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || !std::in_range<int64_t>(value)) return refuse(text("the number {}", value));
    Shape& list = lists_[field_];
    if (list.size() == Shape::max_rank) {
      fail<InputError>("{}: {} of {} has more than {} entries, the most dimensions that a tensor can have", where_,
                       shown(field_), shown(name_), Shape::max_rank);
    }
    list.push_back(static_cast<int64_t>(value));
    return true;
  }

  bool end_array() override {
    --depth_;
    return true;
  }

  bool end_object() override {
    if (--depth_ == 0) return true;
    if (name_ == metadata_key) {
      header_.metadata = strings_;
    } else {
      header_.entries.push_back(finish_entry());
    }
    strings_.clear();
    lists_.clear();
    return true;
  }

  bool null() override { return (depth_ == 1 && name_ == metadata_key) || refuse("null"); }
  bool boolean(bool value) override { return refuse(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return refuse(text("the number {}", value)); }
  bool number_float(double value, const std::string& /*token*/) override {
    return refuse(text("the number {}", value));
  }
  bool binary(Json::binary_t& /*value*/) override { return refuse("binary data"); }

  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail<InputError>("{}: the header is not valid JSON in UTF-8 at its byte {}; the file is damaged", where_, position);
  }

 private:
  [[noreturn]] bool refuse(const std::string& found) const {
    fail<InputError>("{}: {} holds {}{}; {}", where_, shown(name_), found, depth_ > 1 ? " at " + shown(field_) : "",
                     name_ == metadata_key ? "it must map strings to strings"
                                           : "a tensor has a dtype and two lists of sizes, shape and data_offsets");
  }

  template <class T>
  const T& field(const std::map<std::string, T>& fields, const std::string& name, std::string_view kind) const {
    const auto found = fields.find(name);
    if (found == fields.end()) fail<InputError>("{}: tensor {} has no \"{}\" {}", where_, shown(name_), name, kind);
    return found->second;
  }

  StoredType find_type(const std::string& name) const {
    std::vector<std::string_view> known;
    for (const StoredType& type : stored_types()) {
      if (type.name == name) return type;
      known.push_back(type.name);
    }
    fail<InputError>("{}: tensor {} has dtype {}; convert it to one of {}", where_, shown(name_), shown(name),
                     fmt::to_string(fmt::join(known, ", ")));
  }

  SafetensorsEntry finish_entry() const {
    SafetensorsEntry entry{name_, field(lists_, "shape", "list"), find_type(field(strings_, "dtype", "string"))};
    // Strides are products of sizes too, so the other sizes of an empty tensor must also fit.
    auto room = static_cast<int64_t>(std::numeric_limits<int64_t>::max() / element_size(entry.type.dtype));
    for (const int64_t size : entry.shape) room /= std::max<int64_t>(size, 1);
    if (room == 0) {
      fail<InputError>("{}: tensor {} has shape {}, whose size overflows 64 bits", where_, shown(name_), entry.shape);
    }
    const Shape& range = field(lists_, "data_offsets", "list");
    if (range.size() != 2 || std::cmp_not_equal(range[1] - range[0], entry.stored_bytes())) {
      fail<InputError>("{}: tensor {} has data_offsets {}, but {} {} needs a start and an end {} bytes apart", where_,
                       shown(name_), range, entry.type.name, entry.shape, entry.stored_bytes());
    }
    entry.offset = static_cast<uint64_t>(range[0]);
    return entry;
  }

  std::string_view where_;
  SafetensorsHeader header_;
  int depth_ = 0;
  size_t name_count_ = 0;
  std::string name_;
  std::string field_;
  std::set<std::string> names_;
  std::set<std::string> fields_;
  std::map<std::string, std::string> strings_;
  std::map<std::string, Shape> lists_;
};

void check_coverage(std::string_view where, const std::vector<SafetensorsEntry>& entries, uint64_t data_bytes) {
  std::multimap<std::pair<uint64_t, uint64_t>, const SafetensorsEntry*> by_position;
  for (const SafetensorsEntry& entry : entries)
    by_position.emplace(std::pair(entry.offset, entry.stored_bytes()), &entry);
  uint64_t end = 0;
  for (const auto& [position, entry] : by_position) {
    if (entry->offset != end) {
      fail<InputError>("{}: tensor {} starts at byte {} of the data, but what comes before it ends at {}; {}", where,
                       shown(entry->name), entry->offset, end,
                       entry->offset < end ? "tensors may not overlap" : "the data may not have holes");
    }
    end += entry->stored_bytes();
  }
  if (end != data_bytes) {
    fail<InputError>("{}: the header describes {} bytes of data, but {} follow it; {}", where, end, data_bytes,
                     end > data_bytes ? "the file is truncated, so copy or download it again"
                                      : "something was appended to the file");
  }
}

std::string json_string(std::string_view where, const std::string& value) {
  try {
    return Json(value).dump();
  } catch (const Json::type_error&) {
    fail<InputError>("{}: {} is not valid UTF-8, which names and metadata must be", where, shown(value));
  }
}

}  // namespace

std::string shown(const std::string& name) {
  constexpr size_t limit = 200;
  const Json string = name.size() > limit ? name.substr(0, limit) + "..." : name;
  return string.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

StoredType stored_type(DType dtype) {
  return {dtype_trait<&DTypeTraits::safetensors_name>(dtype), dtype, element_size(dtype),
          dtype_trait<&DTypeTraits::is_signed>(dtype)};
}

SafetensorsHeader parse_safetensors_header(std::string_view where, std::string_view json, uint64_t data_bytes) {
  if (!json.starts_with('{')) fail<InputError>("{}: the header does not start with '{{'; the file is damaged", where);
  // The parser would take a zero byte for the end, and ignore what follows.
  if (const size_t zero = json.find('\0'); zero != std::string_view::npos) {
    fail<InputError>("{}: byte {} of the {}-byte header is zero; the file is damaged", where, zero, json.size());
  }
  HeaderParser parser(where);
  Json::sax_parse(json, &parser);
  SafetensorsHeader header = parser.take();
  check_coverage(where, header.entries, data_bytes);
  return header;
}

std::string format_safetensors_header(std::string_view where, const SafetensorsHeader& header) {
  check_name_count(where, header.entries.size() + header.metadata.size());
  std::vector<std::string> members;
  if (!header.metadata.empty()) {
    std::vector<std::string> pairs;
    pairs.reserve(header.metadata.size());
    for (const auto& [key, value] : header.metadata) {
      pairs.push_back(json_string(where, key) + ':' + json_string(where, value));
    }
    members.push_back(fmt::format(R"("{}":{{{}}})", metadata_key, fmt::join(pairs, ",")));
  }
  std::set<std::string_view> names;
  for (const SafetensorsEntry& entry : header.entries) {
    if (entry.name == metadata_key) fail<InputError>("{}: the name {} is reserved by the format", where, metadata_key);
    if (!names.insert(entry.name).second) fail<InputError>("{}: two tensors are named {}", where, shown(entry.name));
    members.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  json_string(where, entry.name), entry.type.name, fmt::join(entry.shape, ","),
                                  entry.offset, entry.offset + entry.stored_bytes()));
  }
  std::string json = fmt::format("{{{}}}", fmt::join(members, ","));
  json.resize((json.size() + 7) / 8 * 8, ' ');
  if (json.size() > max_safetensors_header_bytes) {
    fail<InputError>("{}: names and metadata take {} bytes; the format allows {}", where, json.size(),
                     max_safetensors_header_bytes);
  }
  return json;
}

}  // namespace tessera::detail
