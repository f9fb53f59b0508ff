// The fixtures come from NumPy, by tests/oracle/numpy_files.py.
#include "data/numpy.h"

#include <map>
#include <random>

#include "autograd/ops.h"
#include "tests/support/tensors.h"

namespace numpy_test {

using namespace tessera;
namespace fs = std::filesystem;

namespace {

fs::path fixture(const std::string& name) { return test::source_dir() / "tests/fixtures" / name; }

Tensor load_with_header(const std::string& header, const std::string& values = "") {
  const test::TempDir folder;
  const std::string start{'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, static_cast<char>(header.size()), 0};
  test::write_file(folder.path() / "x.npy", start + header + values);
  return data::load_npy(folder.path() / "x.npy");
}

std::string header_for(const std::string& descr, const std::string& shape) {
  return "{'descr': " + descr + ", 'fortran_order': False, 'shape': " + shape + ", }\n";
}

Tensor random_tensor(std::mt19937& random) {
  Shape shape;
  for (auto rank = random() % 5; rank > 0; --rank) shape.push_back(random() % 5);
  const DType dtype = detail::all_dtypes[random() % std::size(detail::all_dtypes)];
  const Tensor values = (100 * rand(shape)).to(test::device(), dtype);
  return shape.size() > 1 ? values.transpose(0, -1) : values;
}

void require_round_trip(const Tensor& loaded, const Tensor& saved) {
  REQUIRE(loaded.dtype() == (saved.dtype() == DType::bf16 ? DType::f32 : saved.dtype()));
  REQUIRE(loaded.device() == saved.device());
  test::require_close(loaded, saved, {.atol = 0});
}

}  // namespace

TEST_CASE("npz: every dtype, byte order, memory order and version gives the same values") {
  const std::map<std::string, std::pair<DType, int64_t>> dtype_and_first{
      {"f8", {DType::f64, -3}}, {"f4", {DType::f32, -3}},         {"f2", {DType::f16, -3}},   {"i8", {DType::i64, -3}},
      {"i4", {DType::i32, -3}}, {"i2", {DType::i32, -3}},         {"i1", {DType::i32, -3}},   {"u8", {DType::i64, 0}},
      {"u1", {DType::u8, 128}}, {"u4", {DType::i64, 2147483648}}, {"u2", {DType::i32, 32768}}};
  const StateDict arrays = data::load_npz(fixture("numpy_forms.npz"));
  REQUIRE(arrays.size() == 22);
  for (const auto& [name, values] : arrays) {
    INFO(name);
    const auto [dtype, first] = dtype_and_first.at(name.substr(0, 2));
    CHECK(values.dtype() == dtype);
    CHECK(values.is_contiguous());
    test::require_close(values, arange(first, first + 6).view({2, 3}), {.atol = 0});
  }
}

TEST_CASE("npz: arrays can be chosen by name, and objects are refused") {
  const fs::path path = fixture("numpy_savez.npz");
  const StateDict arrays = data::load_npz(path, {.names = {"größe", "empty", "mask"}});
  test::require_close(arrays.at("größe"), full({}, 1.5));
  CHECK(arrays.at("empty").shape() == Shape{0, 3});
  CHECK(arrays.at("mask").to_vector<bool>() == std::vector{true, false});
  REQUIRE_INPUT_ERROR(data::load_npz(path), "\"objects\" in", "Python objects");
  REQUIRE_INPUT_ERROR(data::load_npz(path, {.names = {"x"}}), "no array \"x\"", "\"mask\"");
  REQUIRE_INPUT_ERROR(data::load_npz(path, {.max_bytes = 200}), "200 bytes", ".max_bytes");
  REQUIRE_INPUT_ERROR(data::load_npy(path), "load_npz");
  REQUIRE_INPUT_ERROR(data::load_npz(fixture("numpy_save.npy")), "load_npy");
}

TEST_CASE("npy: a saved file has the bytes that NumPy writes") {
  const test::TempDir folder;
  data::save_npy(arange(6.0).view({2, 3}), folder.path() / "x.npy");
  CHECK(test::read_file(folder.path() / "x.npy") == test::read_file(fixture("numpy_save.npy")));
  REQUIRE_ERROR(data::save_npy({}, folder.path() / "x.npy"), "save_npy", "undefined");
  REQUIRE_ERROR(
      data::save_npz({{"a", ones({1})}, {"b", ones({1}, {.device = Device::meta()})}}, folder.path() / "x.npy"), "'b'",
      "meta");
  test::require_close(data::load_npy(folder.path() / "x.npy"), {0, 1, 2, 3, 4, 5});
}

TEST_CASE("npy: headers may be spelled in any way that NumPy reads") {
  test::require_close(load_with_header(R"({"shape":(2L,),"fortran_order":True,"descr":"u1"})", "\x01\x02"), {1, 2});
  test::require_close(load_with_header(header_for("'|b1'", "(2,)"), "\x01\xFF").sum(), {2});
}

TEST_CASE("npy: what cannot be read is named") {
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<U3'", "()")), "x.npy", "text", "<U3");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<c8'", "()")), "complex");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<M8[ns]'", "()")), "dates");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("[('a', '<f4')]", "()")), "records");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<u8'", "()"), std::string(8, '\xFF')), "18446744073709551615");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<f4'", "(1,1,1,1,1,1,1,1,1)")), "8 dimensions");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<f4'", "(-1,)")), "damaged");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<f4'", "(0, 4294967296, 4294967296)")), "too large");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'<f4'", "(1000000000000,)")), "truncated");
  REQUIRE_INPUT_ERROR(load_with_header(header_for("'|u1'", "(1,)"), "abc"), "2 bytes after");
  REQUIRE_INPUT_ERROR(load_with_header("{'descr': '<f4'}"), "lacks");
}

TEST_CASE("npy and npz: random tensors survive saving and loading", "[device]") {
  std::mt19937 random(1);
  const test::TempDir folder;
  const fs::path path = folder.path() / "file";
  for (int round = 0; round < 24; ++round) {
    const Tensor one = random_tensor(random);
    data::save_npy(one, path);
    require_round_trip(data::load_npy(path, test::device()), one);

    StateDict saved;
    for (int index = 0; index < round % 4; ++index) saved["層/" + std::to_string(index)] = random_tensor(random);
    data::save_npz(saved, path, {.compressed = round % 3 == 0});
    const StateDict loaded = data::load_npz(path, {.device = test::device()});
    REQUIRE(loaded.size() == saved.size());
    for (const auto& [name, values] : saved) require_round_trip(loaded.at(name), values);
  }
}

TEST_CASE("npy and npz: a truncated file is refused, and a changed npz never gives other values") {
  const test::TempDir folder;
  const fs::path path = folder.path() / "file";
  const auto replace_with = [&](const std::string& bytes) {
    fs::remove(path);
    test::write_file(path, bytes);
  };
  const std::string npy = test::read_file(fixture("numpy_save.npy"));
  for (size_t size = 0; size < npy.size(); ++size) {
    replace_with(npy.substr(0, size));
    REQUIRE_INPUT_ERROR(data::load_npy(path), "truncated");
  }
  const Tensor values = randn({20});
  data::save_npz({{"x", values}, {"y", values}}, path, {.compressed = GENERATE(false, true)});
  const std::string npz = test::read_file(path);
  for (size_t at = 0; at < npz.size(); ++at) {
    INFO("byte " << at);
    replace_with(npz.substr(0, at));
    REQUIRE_INPUT_ERROR(data::load_npz(path), "file");
    replace_with(std::string(npz).replace(at, 1, 1, static_cast<char>(npz[at] + 1)));
    try {
      const StateDict loaded = data::load_npz(path);
      REQUIRE(loaded.size() == 2);
      for (const auto& entry : loaded) test::require_close(entry.second, values, {.atol = 0});
    } catch (const InputError&) {
      continue;
    }
  }
}

}  // namespace numpy_test
