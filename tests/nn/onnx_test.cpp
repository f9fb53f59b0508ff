// Exported files must compute what the model does at batch sizes that export never tried, or not be written at all.
#include <cmath>
#include <random>
#include <thread>

#include "tests/nn/onnx_cases.h"
#include "tests/nn/onnx_evaluator.h"
#include "tests/support/tensors.h"

namespace onnx_test {

using namespace tessera;
using onnx_cases::Tensors;
using test::OnnxFile;

namespace {

using Function = std::function<Tensor(const Tensor&)>;

struct Lambda : nn::Module {
  explicit Lambda(Function function) : body(std::move(function)) {}
  Tensor forward(const Tensor& x) override { return body(x); }

  Function body;
};

/// The function becomes the module "inner", and its example is [4, 6].
OnnxFile exported(const Function& function, const nn::OnnxOptions& options = {}) {
  struct Outer : nn::Module {
    explicit Outer(const Function& body) : inner(add<Lambda>("inner", body)) {}
    Tensor forward(const Tensor& x) override { return inner(x); }

    Lambda& inner;
  } model(function);
  const test::TempDir folder;
  try {
    nn::export_onnx(model, randn({4, 6}), folder.path() / "model.onnx", options);
  } catch (const Error&) {
    CHECK(std::filesystem::is_empty(folder.path()));
    CHECK(model.is_training());
    throw;
  }
  return OnnxFile(folder.path() / "model.onnx");
}

void require_same_results(const Function& function, const nn::OnnxOptions& options = {}, int64_t batch = 9) {
  const Tensor x = randn({batch, 6});
  test::require_close(exported(function, options).run({x}).at(0), function(x));
}

}  // namespace

TEST_CASE("ONNX files give the model's outputs at any batch size", "[device]") {
  const test::TempDir folder;
  for (const onnx_cases::Case& each : onnx_cases::all()) {
    INFO(each.name);
    each.model->to(test::device());
    nn::export_onnx(*each.model, each.forward, {each.input(2, test::device())}, folder.path() / "model.onnx");
    const OnnxFile file(folder.path() / "model.onnx");
    each.model->eval();
    each.model->to(Device::cpu());
    for (const int64_t batch : {1, 6}) {
      const Tensor x = each.input(batch);
      const Tensors expected = each.forward({x});
      const Tensors actual = file.run({x});
      REQUIRE(actual.size() == expected.size());
      for (size_t index = 0; index < actual.size(); ++index) {
        INFO("batch " << batch << ", output " << index);
        REQUIRE(actual[index].dtype() == expected[index].dtype());
        test::require_close(actual[index], expected[index], {.rtol = 1e-5, .atol = 1e-5});
      }
    }
  }
}

TEST_CASE("ONNX export follows random chains of views and writes") {
  for (int seed = 0; seed < 40; ++seed) {
    INFO("seed " << seed);
    require_same_results([seed](const Tensor& input) {
      std::mt19937 random(seed);
      const auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
      const Tensor base = (input.unsqueeze(1) * arange(1, 5).unsqueeze(1)).unflatten(2, {2, 3});
      Tensor x = base;
      for (int step = 0; step < 6; ++step) {
        const int64_t dim = 1 + below(3);
        const int64_t other = 1 + below(3);
        const int64_t start = below(x.size(dim));
        const int64_t choice = below(6);
        if (choice == 0) x = x.transpose(dim, other);
        if (choice == 1) x = x.slice(dim, start, {}, other);
        if (choice == 2) x = x.reshape({-1, x.size(3), x.size(1), x.size(2)});
        if (choice == 3) x = cat({x, x.slice(dim, start) + 1}, dim);
        if (choice == 4) x.select(dim, start).mul_(-2);
        if (choice == 5) x = x.transpose(0, dim).contiguous().transpose(0, dim);
      }
      return cat({x.flatten(1), base.flatten(1)}, 1);
    });
  }
}

TEST_CASE("An ONNX file has plain nodes, and the names of the ports and weights") {
  nn::Sequential model;
  model.append<nn::Conv2d>(3, 4, 3);
  model.append<nn::BatchNorm>(4).eval();
  model.append<nn::ReLU>();
  model.append<nn::Flatten>();
  model.append<nn::Linear>(16, 50);
  const test::TempDir folder;
  const bool external = GENERATE(false, true);
  const Tensor x = randn({1, 3, 4, 4});
  nn::export_onnx(model, x, folder.path() / "m.onnx",
                  {.input_names = {"images"}, .external_data = external, .metadata = {{"key", "value"}}});
  CHECK(model.is_training());
  CHECK_FALSE(model.get_submodule("1").is_training());
  CHECK(std::filesystem::exists(folder.path() / "m.onnx.data") == external);

  const OnnxFile file(folder.path() / "m.onnx");
  CHECK(file.node_types() ==
        std::vector<std::string>{"Conv", "BatchNormalization", "Relu", "Reshape", "Gemm", "Identity"});
  CHECK(file.inputs.at(0).name == "images");
  CHECK(file.inputs.at(0).shape == "batch 3 4 4 ");
  CHECK(file.outputs.at(0).name == "output");
  CHECK(file.outputs.at(0).shape == "batch 50 ");
  CHECK(file.metadata == Metadata{{"key", "value"}});
  for (const auto& [name, values] : model.named_parameters())
    test::require_close(file.initializers.at(name), values, {.atol = 0});
  model.eval();
  test::require_close(file.run({x}).at(0), model(x));
}

TEST_CASE("ONNX export takes several inputs of any dtype") {
  nn::Embedding table(10, 4);
  const auto forward = [&](const Tensors& in) { return Tensors{table(in[0]) * in[1].unsqueeze(2), in[1].sum()}; };
  const test::TempDir folder;
  const std::filesystem::path path = folder.path() / "m.onnx";
  nn::export_onnx(table, forward, {randint(0, 10, {2, 3}), rand({2, 3}) > 0.5}, path);
  const OnnxFile file(path);
  const Tensors inputs{randint(0, 10, {8, 3}), rand({8, 3}) > 0.5};
  for (const size_t index : {0, 1}) test::require_close(file.run(inputs).at(index), forward(inputs)[index]);
  CHECK(file.inputs.at(1).name == "input_1");
  CHECK(file.outputs.at(1).shape.empty());

  REQUIRE_ERROR(nn::export_onnx(table, forward, {inputs[0], ones({3})}, path), "[8, 3]", "[3]", "one batch size");
  REQUIRE_ERROR(nn::export_onnx(table, forward, inputs, path, {.input_names = {"a"}}), "1 names", "2 inputs");
  REQUIRE_ERROR(nn::export_onnx(table, forward, inputs, path, {.input_names = {"a", "weight"}}), "'weight'", "in use");
  REQUIRE_ERROR(nn::export_onnx(table, forward, {}, path), "no example");
  REQUIRE_INPUT_ERROR(nn::export_onnx(table, forward, inputs, folder.path() / "absent/m.onnx"), "absent");
}

TEST_CASE("ONNX export stores what does not depend on the input") {
  const Tensor outside = randn({3, 6});
  Tensor cached;
  require_same_results([&](const Tensor& x) { return x * outside[1] + outside.sum().item<double>(); });
  require_same_results([&](const Tensor& x) { return x * (cached = cached.defined() ? cached : sin(arange(6))); });
  require_same_results([&](const Tensor& x) { return x + cross_entropy(outside, tensor({0, 1, 2})); });
  require_same_results([](const Tensor& x) {
    const Tensor row = zeros({6});
    static_cast<float*>(row.data_ptr())[2] = 5;
    return x + row;
  });
}

TEST_CASE("ONNX export refuses operations that depend on the batch size") {
  const auto refuses = [](const Function& function, const std::string& reason) {
    REQUIRE_ERROR(exported(function), "export_onnx", reason, ".dynamic_batch = false");
    require_same_results(function, {.dynamic_batch = false}, 4);
  };
  refuses([](const Tensor& x) { return x.size(0) > 100 ? relu(x) : x; }, "module 'inner' has different operations");
  refuses([](const Tensor& x) { return x.size(0) == 1 ? relu(x) : x; }, "different operations");
  refuses([](const Tensor& x) { return x * (x.size(0) == 4 ? 2 : 3); }, "different arguments to 'mul'");
  refuses([](const Tensor& x) { return stack(x.unbind(0)); }, "different operations");
  refuses([](const Tensor& x) { return x.slice(0, 0, 32) * 2; }, "batch sizes");
  refuses([](const Tensor& x) { return x.slice(0, 0, x.size(0) / 2 * 2); }, "batch sizes");
  refuses([](const Tensor& x) { return x / std::sqrt(x.size(0)); }, "only linear functions");
  refuses([](const Tensor& x) { return x.squeeze(); }, "squeeze()");
  refuses([](const Tensor& x) { return x.view({4, 6}); }, "fails at the batch size");
  refuses([](const Tensor& x) { return x * from_vector(std::vector<float>(x.size(0), 2)).unsqueeze(1); },
          "constant tensors");
}

TEST_CASE("ONNX export refuses what a file cannot repeat") {
  const nn::OnnxOptions options{.dynamic_batch = GENERATE(true, false)};
  const auto refuses = [&](const Function& function, const std::string& reason) {
    REQUIRE_ERROR(exported(function, options), "export_onnx", reason);
  };
  refuses([](const Tensor& x) { return x.sum().item<double>() > 0 ? x : -x; }, "module 'inner' reads values");
  refuses([](const Tensor& x) { return full({1}, *static_cast<float*>(x.data_ptr())); }, "data_ptr()");
  refuses([](const Tensor& x) { return x.masked_select(x > 0); }, "reads values");
  refuses([](const Tensor& x) { return lgamma(x); }, "'lgamma'");
  refuses([](const Tensor& x) { return dropout(x, 0.5, true); }, "random numbers");
  refuses([](const Tensor& x) { return cross_entropy(x, x.argmax(1)); },
          "module 'inner' uses the operation 'CrossEntropy'");
  refuses(
      [](const Tensor& x) {
        Tensor result;
        std::thread([&] { result = x * 2; }).join();
        return result;
      },
      "another thread");

  Tensor state = zeros({6});
  refuses([&](const Tensor& x) { return x + state.add_(1); }, "no state");
  test::require_close(state, zeros({6}));
  refuses([&](const Tensor& x) { return x + (state = state + 1); }, "constant tensors");
  refuses([&](const Tensor& x) { return state = state + x.sum(0); }, "an earlier call");
  int calls = 0;
  refuses([&](const Tensor& x) { return x * ++calls; }, "number");
}

}  // namespace onnx_test
