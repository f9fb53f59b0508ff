#include <memory>
#include <sstream>

#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "optim/sgd.h"
#include "tests/nn/parity.h"

namespace models_parity {

// The twin of tests/oracle/models.py.

using namespace tessera;

namespace {

constexpr int64_t steps = 5;
constexpr int64_t samples = 48;

std::unique_ptr<nn::Module> make_model(const std::string& name) {
  if (name == "mlp") return std::make_unique<nn::models::MLP>();
  if (name == "convnet") return std::make_unique<nn::models::ConvNet>();
  if (name == "resnet9") return std::make_unique<nn::models::ResNet9>();
  if (name == "vit") return std::make_unique<nn::models::ViT>();
  return std::make_unique<nn::models::ViT>(
      nn::models::ViTOptions{.image_size = 224, .patch_size = 16, .width = 384, .num_heads = 6});
}

/// One tensor's change over a run, here and in PyTorch: some elements, then the norm of the whole.
struct Change {
  std::string name;
  Tensor actual;
  Tensor expected;
};

struct Run {
  std::unique_ptr<nn::Module> model;
  Tensor losses;
  Tensor expected_losses;
  std::vector<Change> changes;
};

Tensor summarise(const Tensor& change) {
  const Tensor places = remainder(arange(samples, {.device = change.device()}) * 1'000'003, change.numel());
  return cat({change.flatten().index_select(0, places), change.norm().unsqueeze(0)}).cpu();
}

Run train(const std::string& name, DType dtype, double lr, int64_t batch) {
  const StateDict expected = test::read_fixture("models", name + "/" + to_string(dtype) + "/");
  std::unique_ptr<nn::Module> model = make_model(name);
  test::fill_parameters(*model, dtype);
  StateDict before = model->state_dict();
  for (auto& [key, tensor] : before) tensor = tensor.clone();

  const int64_t side = name == "vit-small" ? 224 : 32;
  optim::SGD optimizer(model->parameters(), {.lr = lr, .momentum = 0.9});
  std::vector<Tensor> losses;
  for (size_t step = 0; step < steps; ++step) {
    const Tensor images = test::noise({batch, 3, side, side}, 1000 + step, dtype);
    const Tensor labels = remainder(arange(batch, {.device = test::device()}) * 3 + step, 10);
    optimizer.zero_grad();
    const Tensor loss = cross_entropy((*model)(images), labels);
    loss.backward();
    optimizer.step();
    losses.push_back(loss.detach());
  }

  std::vector<Change> changes;
  for (const auto& [key, tensor] : model->state_dict()) {
    changes.push_back({.name = key,
                       .actual = summarise(tensor.to(DType::f64) - before.at(key)),
                       .expected = expected.at("changes")[std::ssize(changes)].to(DType::f64)});
  }
  REQUIRE(std::ssize(changes) == expected.at("changes").size(0));
  return {std::move(model), stack(losses), expected.at("losses"), changes};
}

Tensor elements(const Tensor& summary) { return summary.narrow(0, 0, samples); }

void check_f64(const std::string& name) {
  const Run run = train(name, DType::f64, 0.01, 4);
  test::require_close(run.losses, run.expected_losses, {.rtol = 1e-8});
  for (const Change& change : run.changes) {
    INFO(change.name);
    CHECK(test::relative_error(elements(change.actual), elements(change.expected)) <= 1e-8);
    CHECK(test::relative_error(change.actual[samples], change.expected[samples]) <= 1e-8);
  }
}

void check_f32(const std::string& name) {
  const Run run = train(name, DType::f32, 0.001, 8);
  test::require_close(run.losses, run.expected_losses, {.rtol = 1e-4});

  // Buffers change far more than weights and would hide them. Each sample stands for its share of its tensor.
  const auto named = run.model->named_parameters();
  const StateDict parameters(named.begin(), named.end());
  std::vector<Tensor> actual;
  std::vector<Tensor> expected;
  for (const Change& change : run.changes) {
    if (!parameters.contains(change.name)) continue;
    const double weight = std::sqrt(parameters.at(change.name).numel());
    actual.push_back(elements(change.actual) * weight);
    expected.push_back(elements(change.expected) * weight);
  }
  CHECK(test::relative_error(cat(actual), cat(expected)) <= 0.05);
}

void check_training(const std::string& name) {
  INFO(name);
  check_f64(name);
  check_f32(name);
}

}  // namespace

TEST_CASE("mlp trains as in PyTorch", "[device][math][heavy]") { check_training("mlp"); }
TEST_CASE("convnet trains as in PyTorch", "[device][math]") { check_training("convnet"); }
TEST_CASE("resnet9 trains as in PyTorch", "[device][math][heavy]") { check_training("resnet9"); }
TEST_CASE("vit trains as in PyTorch", "[device][math][heavy]") { check_training("vit"); }
TEST_CASE("vit-small trains as in PyTorch", "[device][heavy]") { check_training("vit-small"); }

TEST_CASE("models have their twins' names, shapes and initial statistics") {
  const std::string name = GENERATE("mlp", "convnet", "resnet9", "vit", "vit-small");
  manual_seed(1);
  const StateDict state = make_model(name)->state_dict();

  std::vector<std::string> shapes;
  for (const auto& [key, tensor] : state) shapes.push_back(key + " " + to_string(tensor.shape()));
  std::vector<std::string> twin_shapes;
  std::istringstream lines(load_safetensors_metadata(test::fixture_path("models")).at("shapes"));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(name + " ")) twin_shapes.push_back(line.substr(name.size() + 1));
  }
  REQUIRE(shapes == twin_shapes);

  const Tensor moments = test::read_fixture("models", name + "/").at("initial");
  int64_t row = 0;
  for (const auto& [key, tensor] : state) {
    INFO(name << " " << key);
    const std::vector<double> twin = moments[row++].to_vector<double>();
    // Five standard errors of the difference between two samples' means; those of their deviations are smaller.
    const double margin = 5 * twin[0] * std::sqrt(2 / static_cast<double>(tensor.numel()));
    const Tensor values = tensor.to(DType::f32);
    CHECK(std::abs(values.std({}, {.correction = 0}).item<double>() - twin[0]) <= margin);
    CHECK(std::abs(values.mean().item<double>() - twin[1]) <= margin);
  }
}

}  // namespace models_parity
