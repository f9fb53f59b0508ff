#include "core/io/safetensors.h"

#include <sys/stat.h>

#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "core/array/array_ops.h"
#include "tests/support/test.h"

namespace tessera::detail::safetensors_test {
namespace {

using namespace std::string_literals;
using Values = std::vector<double>;

std::string file_bytes(const std::string& header, const std::string& data = "") {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

std::string from_hex(const std::string& digits) {
  std::string bytes;
  for (size_t at = 0; at < digits.size(); at += 2) bytes += static_cast<char>(std::stoi(digits.substr(at, 2), {}, 16));
  return bytes;
}

/// What safetensors.torch.save (version 0.8.0) returned for the tensors in the first case below.
std::string python_file() {
  return file_bytes(
      R"({"__metadata__":{"format":"pt","note":"größe"},"i64":{"dtype":"I64","shape":[],"data_offsets":[0,8]},)"
      R"("f64":{"dtype":"F64","shape":[2],"data_offsets":[8,24]},)"
      R"("empty":{"dtype":"F32","shape":[0,3],"data_offsets":[24,24]},)"
      R"("f32":{"dtype":"F32","shape":[2,3],"data_offsets":[24,48]},)"
      R"("u32":{"dtype":"U32","shape":[2],"data_offsets":[48,56]},)"
      R"("i32":{"dtype":"I32","shape":[2],"data_offsets":[56,64]},)"
      R"("bf16":{"dtype":"BF16","shape":[2],"data_offsets":[64,68]},)"
      R"("f16":{"dtype":"F16","shape":[2],"data_offsets":[68,72]},)"
      R"("u16":{"dtype":"U16","shape":[2],"data_offsets":[72,76]},)"
      R"("i16":{"dtype":"I16","shape":[2],"data_offsets":[76,80]},)"
      R"("i8":{"dtype":"I8","shape":[2],"data_offsets":[80,82]},)"
      R"("u8":{"dtype":"U8","shape":[3],"data_offsets":[82,85]},)"
      R"("bool":{"dtype":"BOOL","shape":[2],"data_offsets":[85,87]}})",
      from_hex("0000000000ffffff000000000000f83f00000000000002c00000803f0000004000004040000080400000a0400000c040"
               "ffffffff02000000f9ffffffffffff7f404000be0038fffbffff010000800500807f00ff030100"));
}

Values values_of(const Array& array) {
  Values values(array.numel());
  read_into(values.data(), DType::f64, array);
  return values;
}

Array counting(const Shape& shape, DType dtype, Device device = Device::cpu()) {
  Values values(shape.numel());
  std::iota(values.begin(), values.end(), 0);
  Array array = Array::empty(shape, dtype, device);
  copy_into(array, Array::borrow(values.data(), shape, DType::f64));
  return array;
}

struct Scratch {
  test::TempDir folder;
  std::filesystem::path path = folder.path() / "w.safetensors";

  SafetensorsFile load(const std::string& bytes) const {
    test::write_file(path, bytes);
    return read_safetensors(path);
  }
};

TEST_CASE_METHOD(Scratch, "safetensors: a file from the Python library is read exactly") {
  struct Expected {
    std::string name;
    DType dtype;
    Shape shape;
    Values values;
  };
  const std::vector<Expected> tensors = {
      {"i64", DType::i64, {}, {-1099511627776}}, {"f64", DType::f64, {2}, {1.5, -2.25}},
      {"empty", DType::f32, {0, 3}, {}},         {"f32", DType::f32, {2, 3}, {1, 2, 3, 4, 5, 6}},
      {"u32", DType::i64, {2}, {4294967295, 2}}, {"i32", DType::i32, {2}, {-7, 2147483647}},
      {"bf16", DType::bf16, {2}, {3, -0.125}},   {"f16", DType::f16, {2}, {0.5, -65504}},
      {"u16", DType::i32, {2}, {65535, 1}},      {"i16", DType::i32, {2}, {-32768, 5}},
      {"i8", DType::i32, {2}, {-128, 127}},      {"u8", DType::u8, {3}, {0, 255, 3}},
      {"bool", DType::boolean, {2}, {1, 0}},
  };
  const SafetensorsFile file = load(python_file());
  CHECK(file.metadata == std::map<std::string, std::string>{{"format", "pt"}, {"note", "größe"}});
  REQUIRE(file.arrays.size() == tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto& [name, array] = file.arrays[index];
    CAPTURE(name);
    CHECK(name == tensors[index].name);
    CHECK(array.dtype() == tensors[index].dtype);
    CHECK(array.shape() == tensors[index].shape);
    CHECK(values_of(array) == tensors[index].values);
  }
}

TEST_CASE_METHOD(Scratch, "safetensors: written data is row-major and aligned", "[device]") {
  write_safetensors(path, {{{"a", counting({3}, DType::u8, test::device())},
                            {"b", counting({2, 2}, DType::f32, test::device()).transpose(0, 1)}},
                           {{"k", "seven"}}});
  CHECK(test::read_file(path) ==
        file_bytes(R"({"__metadata__":{"k":"seven"},"a":{"dtype":"U8","shape":[3],"data_offsets":[16,19]},)"
                   R"("b":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]}}    )",
                   from_hex("00000000000000400000803f00004040000102")));
}

TEST_CASE_METHOD(Scratch, "safetensors: every dtype and layout comes back", "[device]") {
  SafetensorsFile file{.metadata = {{"", ""}, {"line\n\"quoted\"", "zero\0byte"s}}};
  for (const DType dtype :
       {DType::u8, DType::f64, DType::boolean, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32}) {
    const Array base = counting({3, 1, 5}, dtype, test::device());
    for (const Array& view : {base, base.transpose(0, 2), base.narrow(2, 1, 2, 2), base.expand({3, 4, 5}),
                              base.narrow(0, 0, 0), base.select(2, 4).select(1, 0).select(0, 2)}) {
      file.arrays.emplace_back("层\\\"" + std::to_string(file.arrays.size()), view);
    }
  }
  write_safetensors(path, file);
  const SafetensorsFile loaded = read_safetensors(path);
  CHECK(loaded.metadata == file.metadata);
  REQUIRE(loaded.arrays.size() == file.arrays.size());
  for (size_t index = 0; index < file.arrays.size(); ++index) {
    const auto& [name, array] = file.arrays[index];
    CAPTURE(name);
    CHECK(loaded.arrays[index].first == name);
    CHECK(loaded.arrays[index].second.dtype() == array.dtype());
    CHECK(loaded.arrays[index].second.shape() == array.shape());
    CHECK(values_of(loaded.arrays[index].second) == values_of(array));
  }
}

TEST_CASE_METHOD(Scratch, "safetensors: a refused save leaves the old file") {
  test::write_file(path, "old");
  const Array one = counting({1}, DType::f32);
  const auto save = [&](const std::string& name, const Array& array) {
    write_safetensors(path, {.arrays = {{"first", one}, {name, array}}});
  };
  REQUIRE_ERROR(save("first", one), "two tensors", "first");
  REQUIRE_ERROR(save("__metadata__", one), "reserved");
  REQUIRE_ERROR(save("caf\xe9", one), "caf", "UTF-8");
  REQUIRE_ERROR(save("none", Array()), "none", "undefined");
  REQUIRE_ERROR(save("shape", Array::empty({2}, DType::f32, Device::meta())), "shape", "meta");
  CHECK(test::read_file(path) == "old");
}

TEST_CASE_METHOD(Scratch, "safetensors: a reader gives single tensors and ranges") {
  test::write_file(path, python_file());
  const SafetensorsReader reader(path);
  CHECK(reader.contains("f32"));
  CHECK_FALSE(reader.contains("__metadata__"));
  CHECK(reader.entry("f32").shape == Shape{2, 3});
  CHECK(values_of(reader.read("f64")) == Values{1.5, -2.25});
  CHECK(values_of(reader.read_range("f32", 2, 3)) == Values{3, 4, 5});
  CHECK(values_of(reader.read_range("i16", 1, 1)) == Values{5});
  CHECK(reader.read_range("f32", 6, 0).shape() == Shape{0});
  REQUIRE_INPUT_ERROR(reader.read("f33"), "w.safetensors", "f33");
  REQUIRE_INPUT_ERROR(reader.read_range("f32", 4, 3), "3 elements from position 4", "[2, 3]");
  REQUIRE_INPUT_ERROR(reader.read_range("f32", -1, 2), "position -1");
  REQUIRE_INPUT_ERROR(reader.read_range("f32", 1, INT64_MAX), "position 1");
  std::filesystem::resize_file(path, 810);
  REQUIRE_INPUT_ERROR(reader.read("f32"), "truncated");
}

TEST_CASE_METHOD(Scratch, "safetensors: unusual but legal files are read") {
  CHECK(load(file_bytes("{}")).arrays.empty());
  CHECK(load(file_bytes(R"({"__metadata__": null}   )")).metadata.empty());
  // A header of 640 bytes makes the file start like a pickle.
  CHECK(load(file_bytes("{}" + std::string(638, ' '))).arrays.empty());

  const SafetensorsFile file = load(file_bytes(R"({"unaligned": {"data_offsets": [1, 5], "shape": [], "dtype": "F32"},
                                                  "flag": {"dtype": "BOOL", "shape": [], "data_offsets": [0, 1], "by": "x"}})",
                                               from_hex("ff0000803f")));
  CHECK(values_of(file.arrays.at(0).second) == Values{1});
  CHECK(*file.arrays.at(1).second.data<uint8_t>() == 1);
}

TEST_CASE_METHOD(Scratch, "safetensors: a malformed file is refused with its name and the values") {
  const auto tensor = [](const std::string& name, const std::string& dtype, const std::string& shape,
                         const std::string& range) {
    return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + range + '}';
  };
  const auto file = [](const std::string& members, size_t data_bytes = 4) {
    return file_bytes('{' + members + '}', std::string(data_bytes, '\0'));
  };
  const std::string good = tensor("a", "F32", "[1]", "[0,4]");
  const std::vector<std::pair<std::string, std::string>> files = {
      {"", "only 0 bytes"},
      {"some text that is no model", "not a safetensors file"},
      {from_hex("01e1f50500000000") + "{}", "claims 100000001 bytes; the format allows 100000000"},
      {from_hex("ffffffffffffffff") + "{}", "claims 18446744073709551615 bytes"},
      {from_hex("8002000000000000") + "{}", "claims 640 bytes, but only 2 follow"},
      {file_bytes("", "{}"), "does not start with '{'"},
      {file_bytes("{}x"), "not valid JSON"},
      {file_bytes("{}\0x"s), "byte 2 of the 4-byte header is zero"},
      {file(tensor("\xff", "F32", "[1]", "[0,4]")), "UTF-8"},
      {file(good, 3), "4 bytes of data, but 3 follow it; the file is truncated"},
      {file(good, 5), "appended"},
      {file(good + ',' + good), R"(names "a" twice)"},
      {file(R"("a":{"shape":[],"shape":[]})"), R"("a" has "shape" twice)"},
      {file(good + ',' + tensor("b", "U8", "[2]", "[3,5]"), 5), R"("b" starts at byte 3 of the data)"},
      {file(good + ',' + tensor("b", "F32", "[1]", "[0,4]")), "overlap"},
      {file(tensor("a", "U8", "[2]", "[2,4]")), "holes"},
      {file(tensor("a", "F32", "[2]", "[0,4]")), "F32 [2] needs a start and an end 8 bytes apart"},
      {file(tensor("a", "F32", "[1]", "[4,0]")), "data_offsets [4, 0]"},
      {file(tensor("a", "F32", "[1]", "[0,4,4]")), "data_offsets [0, 4, 4]"},
      {file(tensor("a", "F4", "[8]", "[0,4]")), R"(dtype "F4")"},
      {file(tensor("a", "C64", "[1]", "[0,8]"), 8), R"(dtype "C64")"},
      {file(tensor("a", "F32", "[-1]", "[0,4]")), R"(the number -1 at "shape")"},
      {file(tensor("a", "F32", "[1.5]", "[0,4]")), "the number 1.5"},
      {file(tensor("a", "F32", "[9223372036854775808]", "[0,4]")), "the number 9223372036854775808"},
      {file(tensor("a", "F32", "[4294967296,4294967296]", "[0,0]"), 0), "overflows"},
      {file(tensor("a", "F32", "[0,4294967296,4294967296]", "[0,0]"), 0), "overflows"},
      {file(tensor("a", "F32", "[1000000000000]", "[0,4000000000000]")), "truncated"},
      {file(tensor("a", "F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]")), "more than 8"},
      {file(tensor("a", "F32", std::string(1'000'000, '['), "[0,4]")), "nested list"},
      {file(tensor("a", "F32", R"("1")", "[0,4]")), R"(no "shape" list)"},
      {file(R"("a":{"shape":[],"data_offsets":[0,4]})"), R"(no "dtype")"},
      {file(R"("a":{"b":{"c":{}}})"), "nested object"},
      {file(R"("a\u001b[2J":null)"), R"("a\u001b[2J" holds null)"},
      {file(R"("__metadata__":{"epoch":3})", 0), R"(the number 3 at "epoch"; it must map strings to strings)"},
      {"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl"s, "safetensors.torch.save_file"},
      {from_hex("80028a0a6cfc9c46f9206aa850192e"), "pickle"},
      {from_hex("1f8b08000000000000030000"), "gzip"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull"},
      {"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML page"},
  };
  for (const auto& [bytes, message] : files) REQUIRE_INPUT_ERROR(load(bytes), path.string(), message);

  const std::filesystem::path pipe = folder.path() / "pipe";
  REQUIRE(mkfifo(pipe.c_str(), 0600) == 0);
  REQUIRE_INPUT_ERROR(read_safetensors(pipe), "a pipe or a device");
  REQUIRE_INPUT_ERROR(read_safetensors(folder.path()), "a folder");
  REQUIRE_INPUT_ERROR(read_safetensors(folder.path() / "absent"), "absent", "No such file");
}

TEST_CASE_METHOD(Scratch, "safetensors: a header with too many names is refused") {
  const auto object = [](int keys) {
    std::string members = R"("":"")";
    for (int key = 1; key < keys; ++key) members += ",\"" + std::to_string(key) + R"(":"")";
    return '{' + members + '}';
  };
  const std::string metadata = R"({"__metadata__":)" + object(200'000);
  SafetensorsFile full = load(file_bytes(metadata + '}'));
  CHECK(full.metadata.size() == 200'000);
  REQUIRE_INPUT_ERROR(load(file_bytes(metadata + R"(,"a":{}})")), "over 200000 tensors and metadata keys");
  REQUIRE_INPUT_ERROR(load(file_bytes(R"({"a":)" + object(101) + '}')), "over 100 fields");
  full.arrays.emplace_back("a", counting({1}, DType::f32));
  REQUIRE_INPUT_ERROR(write_safetensors(path, full), "over 200000");
}

TEST_CASE_METHOD(Scratch, "safetensors: every truncation is refused") {
  const std::string whole = python_file();
  test::write_file(path, whole);
  for (size_t size = whole.size(); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    REQUIRE_INPUT_ERROR(read_safetensors(path), "truncated");
  }
}

TEST_CASE_METHOD(Scratch, "safetensors: a mutated file is refused, or read within its size") {
  const std::string original = python_file();
  const std::string syntax = R"(0123456789-.,:"[]{}\ )";
  std::mt19937 random(11);
  int accepted = 0;
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = original;
    for (auto edits = 1 + (random() % 3); edits > 0; --edits) {
      const char letter = round % 2 == 0 ? syntax[random() % syntax.size()] : static_cast<char>(random());
      bytes[random() % bytes.size()] = letter;
    }
    CAPTURE(round);
    size_t loaded_bytes = 0;
    try {
      for (const auto& [name, array] : load(bytes).arrays) loaded_bytes += array.nbytes();
      ++accepted;
    } catch (const InputError&) {
      ++refused;
    }
    REQUIRE(loaded_bytes <= bytes.size());
    std::filesystem::remove(path);  // Some file systems flush a file that is truncated and rewritten.
  }
  CHECK(accepted > 50);
  CHECK(refused > 1000);
}

}  // namespace
}  // namespace tessera::detail::safetensors_test
