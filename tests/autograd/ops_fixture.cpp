#include "tests/autograd/ops_fixture.h"

#include <iterator>
#include <sstream>

#include "autograd/serialize.h"
#include "tests/support/paths.h"

namespace tessera::test {
namespace {

std::vector<int64_t> read_numbers(std::istream& words) {
  return {std::istream_iterator<int64_t>(words), std::istream_iterator<int64_t>()};
}

Tensor read_tensor(std::istream& words, const StateDict& pools) {
  static const std::map<std::string, DType> dtypes = {
      {"f64", DType::f64}, {"f32", DType::f32}, {"f16", DType::f16}, {"bf16", DType::bf16},
      {"i64", DType::i64}, {"i32", DType::i32}, {"u8", DType::u8},   {"bool", DType::boolean}};
  std::string dtype;
  std::string pool;
  int64_t offset = 0;
  words >> dtype >> pool >> offset;
  const Shape shape = read_numbers(words);
  return pools.at(pool).narrow(0, offset, shape.numel()).view(shape).to(dtypes.at(dtype));
}

Sample read_sample(std::istream& words, const std::vector<Tensor>& tensors) {
  const auto next_field = [&] {
    std::string field;
    std::getline(words, field, '|');
    return field;
  };
  const auto next_numbers = [&] {
    std::istringstream field(next_field());
    return read_numbers(field);
  };
  const auto next_tensors = [&] {
    std::vector<Tensor> list;
    for (const int64_t number : next_numbers()) {
      list.push_back(number < 0 ? Tensor() : tensors.at(static_cast<size_t>(number)));
    }
    return list;
  };
  const std::string flags = next_field();
  const auto has = [&](const char* flag) { return flags.find(flag) != std::string::npos; };
  return {.inputs = next_tensors(),
          .numbers = {next_numbers()},
          .outputs = next_tensors(),
          .gradients = next_tensors(),
          .throws = has("throws"),
          .smooth = has("smooth"),
          .edits = has("edits"),
          .typed = has("typed"),
          .widens = has("widens"),
          .reads = has("reads")};
}

}  // namespace

std::map<std::string, std::vector<Sample>> read_samples(const std::string& fixture) {
  const auto path = source_dir() / "tests/fixtures" / (fixture + ".safetensors");
  const StateDict pools = load_safetensors(path);
  std::istringstream index(load_safetensors_metadata(path).at("index"));

  std::map<std::string, std::vector<Sample>> samples;
  std::vector<Tensor> tensors;
  std::string operation;
  for (std::string line; std::getline(index, line);) {
    std::istringstream words(line);
    std::string kind;
    words >> kind >> std::ws;
    if (kind == "tensor") {
      tensors.push_back(read_tensor(words, pools));
    } else if (kind == "op") {
      std::getline(words, operation);
    } else {
      samples[operation].push_back(read_sample(words, tensors));
    }
  }
  return samples;
}

}  // namespace tessera::test
