#include <map>
#include <memory>

#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/convolution.h"
#include "nn/convolution_nd.h"
#include "nn/init.h"
#include "nn/loss.h"
#include "nn/patches.h"
#include "nn/pooling.h"
#include "nn/transformer.h"
#include "nn/weight_norm.h"
#include "tests/nn/parity.h"

namespace layers_parity {

// The twin of tests/oracle/layers.py.

using namespace tessera;

namespace {

using Tensors = std::vector<Tensor>;

Tensor call(nn::ModuleBase& module, Tensors x) {
  x.resize(4);
  if (auto* layer = dynamic_cast<nn::MultiheadAttention*>(&module)) return (*layer)(x[0], x[1], x[2], x[3]);
  if (auto* layer = dynamic_cast<nn::ModuleOf<Tensor(const Tensor&, const Tensor&)>*>(&module)) {
    return (*layer)(x[0], x[1]);
  }
  return dynamic_cast<nn::Module&>(module)(x[0]);
}

/// Two calls in training mode and one in evaluation: their outputs, the summed gradients, and the buffers.
StateDict record(nn::ModuleBase& module, const Tensors& inputs, DType dtype) {
  test::fill_parameters(module, dtype);
  nn::NamedTensors named = module.named_parameters();
  Tensors leaves;
  for (const Tensor& input : inputs) {
    leaves.push_back(is_floating_point(input.dtype()) ? input.to(dtype).clone().requires_grad_() : input);
    named.emplace_back("input " + std::to_string(leaves.size() - 1), leaves.back());
  }

  StateDict results;
  for (size_t number = 0; number < 3; ++number) {
    module.train(number < 2);
    Tensors arguments = leaves;
    if (leaves[0].requires_grad()) arguments[0] = leaves[0] * (number + 1);
    const Tensor output = call(module, arguments);
    output.backward(test::noise(output.shape(), 50 + number, dtype));
    results["output " + std::to_string(number)] = output;
  }
  for (const auto& [name, tensor] : named) {
    if (tensor.grad().defined()) results["gradient of " + name] = tensor.grad();
  }
  for (const auto& [name, buffer] : module.named_buffers()) results[name] = buffer;
  return results;
}

template <class... Modules>
std::unique_ptr<nn::Sequential> in_sequence(const std::shared_ptr<Modules>&... modules) {
  auto sequence = std::make_unique<nn::Sequential>();
  (sequence->push_back(modules), ...);
  return sequence;
}

nn::ModuleBase&& with_weight_norm(nn::ModuleBase&& module, std::optional<int64_t> dim) {
  nn::utils::weight_norm(module, "weight", dim);
  return std::move(module);
}

std::map<std::string, StateDict> record_signal_and_volume_layers(DType dtype) {
  using std::make_shared;
  const Tensor signals = test::noise({2, 2, 6}, 107);
  const Tensor images = test::noise({1, 2, 4, 4}, 108);
  const Tensor volumes = test::noise({1, 2, 3, 2, 4}, 109);
  const Tensor scores = test::noise({3, 4}, 110);
  const Tensor other = test::noise({3, 4}, 111);
  const Tensor classes = tensor({3, 0, 1}).to(test::device());
  const Tensor weight = tensor({1.0, 2.0, 0.5, 4.0});

  std::map<std::string, StateDict> records;
  const auto add = [&](const std::string& name, auto&& module, const Tensors& inputs) {
    INFO(name);
    records[name] = record(module, inputs, dtype);
  };
  add("Conv1d", nn::Conv1d(2, 4, 3, {.stride = 2, .padding = 2, .groups = 2, .padding_mode = PadMode::circular}),
      {signals});
  add("Conv1d with weight norm", with_weight_norm(nn::Conv1d(2, 3, 2, {.same_padding = true}), 0), {signals});
  add("Conv2d reflecting", nn::Conv2d(2, 1, {2, 3}, {.padding_mode = PadMode::reflect, .same_padding = true}),
      {images});
  add("Conv3d", nn::Conv3d(2, 2, {2, 1, 3}, {.stride = {1, 1, 2}, .padding = {1, 0, 0}, .bias = false}), {volumes});
  add("ConvTranspose1d",
      with_weight_norm(nn::ConvTranspose1d(2, 1, 3, {.stride = 2, .padding = 1, .output_padding = 1}), std::nullopt),
      {signals});
  add("ConvTranspose3d", nn::ConvTranspose3d(2, 1, {2, 1, 1}, {.stride = {2, 1, 1}}), {volumes});
  add("1-D pools",
      *in_sequence(make_shared<nn::MaxPool1d>(2, nn::MaxPool1d::Options{.stride = 1}),
                   make_shared<nn::AvgPool1d>(2, nn::AvgPool1d::Options{.stride = 1}),
                   make_shared<nn::AdaptiveMaxPool1d>(3), make_shared<nn::AdaptiveAvgPool1d>(2)),
      {signals});
  add("3-D pools",
      *in_sequence(make_shared<nn::AvgPool3d>(2, nn::AvgPool3d::Options{.stride = 1, .padding = 1}),
                   make_shared<nn::MaxPool3d>(2, nn::MaxPool3d::Options{.stride = 1}),
                   make_shared<nn::AdaptiveAvgPool3d>(3), make_shared<nn::AdaptiveMaxPool3d>(2)),
      {volumes});
  add("patches",
      *in_sequence(make_shared<nn::PixelUnshuffle>(2), make_shared<nn::Unfold>(2, UnfoldOptions{.padding = 1}),
                   make_shared<nn::Fold>(4, 2), make_shared<nn::PixelShuffle>(2)),
      {images});
  add("more activations",
      *in_sequence(make_shared<nn::ELU>(0.5), make_shared<nn::Hardswish>(), make_shared<nn::LeakyReLU>(0.2),
                   make_shared<nn::GLU>(0), make_shared<nn::Softplus>(2, 1), make_shared<nn::ReLU6>(),
                   make_shared<nn::LogSigmoid>()),
      {signals});
  add("CosineSimilarity", nn::CosineSimilarity(0), {scores, other});
  add("MSELoss", nn::MSELoss({.reduction = Reduction::sum}), {scores, other});
  add("L1Loss", nn::L1Loss(), {scores, other});
  add("SmoothL1Loss", nn::SmoothL1Loss({.beta = 0.5}), {scores, other});
  add("HuberLoss", nn::HuberLoss({.delta = 0.5}), {scores, other});
  add("KLDivLoss", nn::KLDivLoss({.reduction = KLDivReduction::batchmean, .log_target = true}), {scores, other});
  add("CrossEntropyLoss", nn::CrossEntropyLoss({.weight = weight}), {scores, classes});
  add("NLLLoss", nn::NLLLoss({.weight = weight, .ignore_index = 0}), {scores, classes});
  add("BCEWithLogitsLoss", nn::BCEWithLogitsLoss({.pos_weight = weight}), {scores, other});
  return records;
}

std::map<std::string, StateDict> record_layers(DType dtype) {
  const Tensor rows = test::noise({5, 3}, 100);
  const Tensor images = test::noise({2, 4, 5, 3}, 101);
  const Tensor tokens = test::noise({2, 3, 4}, 102);
  const Tensor keys = test::noise({2, 5, 4}, 103);
  const Tensor values = test::noise({2, 5, 4}, 104);
  const Tensor words = tensor({{1, 4, 1}, {0, 2, 4}}).to(test::device());
  const Tensor allowed = tensor({{1, 0, 1}, {0, 1, 0}, {1, 1, 0}}).to(test::device(), DType::boolean);

  nn::Sequential activations;
  activations.append<nn::SiLU>();
  activations.append<nn::GELU>();
  activations.append<nn::Tanh>();
  activations.append<nn::GELU>(GeluForm::tanh);
  activations.append<nn::ReLU>();
  activations.append<nn::Identity>();
  activations.append<nn::Sigmoid>();

  std::map<std::string, StateDict> records = {{"activations", record(activations, {rows}, dtype)}};
  const auto add = [&](const std::string& name, nn::ModuleBase&& module, const Tensors& inputs) {
    INFO(name);
    records[name] = record(module, inputs, dtype);
  };
  add("Linear", nn::Linear(3, 2), {rows});
  add("Linear without bias", nn::Linear(4, 3, {.bias = false}), {tokens});
  add("Conv2d", nn::Conv2d(4, 2, 3), {images});
  add("Conv2d options",
      nn::Conv2d(4, 2, {2, 3}, {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2, .bias = false}),
      {images});
  add("ConvTranspose2d",
      nn::ConvTranspose2d(
          4, 6, {2, 3},
          {.stride = {2, 1}, .padding = {0, 1}, .output_padding = {1, 0}, .groups = 2, .dilation = {1, 2}}),
      {images});
  add("Upsample", nn::Upsample({.scale_factor = 2, .mode = InterpolateMode::bilinear}), {images});
  add("GroupNorm", nn::GroupNorm(2, 4, {.eps = 0.01}), {images});
  add("RMSNorm", nn::RMSNorm(4, {.eps = 0.01}), {tokens});
  add("SelfAttention grouped", nn::SelfAttention(8, 4, {.num_kv_heads = 2}), {test::noise({2, 3, 8}, 106)});
  add("MaxPool2d", nn::MaxPool2d(3, {.stride = 2, .padding = 1, .ceil_mode = true}), {images});
  add("AvgPool2d", nn::AvgPool2d({3, 2}, {.padding = 1, .count_include_pad = false}), {images});
  add("AdaptiveMaxPool2d", nn::AdaptiveMaxPool2d({2, 1}), {images});
  add("AdaptiveAvgPool2d", nn::AdaptiveAvgPool2d(2), {images});
  add("Flatten", nn::Flatten(), {tokens});
  add("Embedding", nn::Embedding(5, 3), {words});
  add("Embedding with padding", nn::Embedding(5, 3, {.padding_idx = -1}), {words});
  add("BatchNorm1d", nn::BatchNorm1d(3), {rows});
  add("BatchNorm2d", nn::BatchNorm2d(4, {.eps = 0.01, .momentum = 0.3}), {images});
  add("BatchNorm without weights", nn::BatchNorm(3, {.affine = false}), {tokens});
  add("BatchNorm without statistics", nn::BatchNorm(3, {.track_running_stats = false}), {rows});
  add("LayerNorm", nn::LayerNorm(4), {tokens});
  add("LayerNorm without bias", nn::LayerNorm({3, 4}, {.eps = 0.01, .bias = false}), {tokens});
  add("LayerNorm without weights", nn::LayerNorm(4, {.elementwise_affine = false}), {tokens});
  add("SelfAttention", nn::SelfAttention(4, 2), {tokens});
  add("SelfAttention masked", nn::SelfAttention(4, 2), {tokens, allowed});
  add("SelfAttention causal", nn::SelfAttention(4, 2, {.bias = false, .is_causal = true}), {tokens});
  add("MultiheadAttention", nn::MultiheadAttention(4, 2), {tokens, keys, values});
  add("MultiheadAttention masked", nn::MultiheadAttention(4, 2), {tokens, keys, values, test::noise({3, 5}, 105)});
  add("MultiheadAttention causal", nn::MultiheadAttention(4, 2, {.bias = false, .is_causal = true}),
      {tokens, keys, values});
  add("TransformerBlock", nn::TransformerBlock(4, 2), {tokens, allowed});
  add("TransformerBlock options",
      nn::TransformerBlock(4, 2,
                           {.mlp_ratio = 1.5, .gelu = GeluForm::tanh, .eps = 0.01, .bias = false, .is_causal = true}),
      {tokens});
  records.merge(record_signal_and_volume_layers(dtype));
  return records;
}

StateDict initial_values() {
  namespace init = nn::init;
  const auto blank = [] { return empty({300, 40, 2, 2}, {.device = test::device()}); };
  return {
      {"Linear weight", nn::Linear(100, 500).weight},
      {"Linear bias", nn::Linear(3, 50'000).bias},
      {"Conv2d weight", nn::Conv2d(40, 400, {3, 2}, {.groups = 2}).weight},
      {"Conv2d bias", nn::Conv2d(4, 50'000, {1, 3}, {.groups = 2}).bias},
      {"ConvTranspose2d weight", nn::ConvTranspose2d(400, 40, {3, 2}, {.groups = 2}).weight},
      {"Embedding", nn::Embedding(500, 100).weight},
      {"constant_", init::constant_(blank(), 0.25)},
      {"zeros_", init::zeros_(blank())},
      {"ones_", init::ones_(blank())},
      {"uniform_", init::uniform_(blank(), -1, 3)},
      {"normal_", init::normal_(blank(), 2, 0.5)},
      {"trunc_normal_", init::trunc_normal_(blank(), 1, 2, -0.5, 4)},
      {"xavier_uniform_", init::xavier_uniform_(blank(), 2)},
      {"xavier_normal_", init::xavier_normal_(blank())},
      {"kaiming_uniform_", init::kaiming_uniform_(blank(), 0.5)},
      {"kaiming_normal_", init::kaiming_normal_(blank(), 0, init::FanMode::fan_out)},
      {"orthogonal_", init::orthogonal_(blank(), 3)},
  };
}

}  // namespace

TEST_CASE("layers give PyTorch's outputs, gradients and buffers", "[device][math]") {
  const DType dtype = GENERATE(DType::f64, DType::f32);
  const double tolerance = dtype == DType::f64 ? 1e-11 : 2e-5;
  const auto records = record_layers(dtype);
  REQUIRE(test::names_in(records) == test::names_in(test::read_fixture("layers", "layer/")));
  for (const auto& [name, actual] : records) {
    INFO(name << " in " << dtype);
    const StateDict expected = test::read_fixture("layers", "layer/" + name + "/");
    REQUIRE(test::names_in(actual) == test::names_in(expected));
    for (const auto& [key, tensor] : actual) {
      INFO(key);
      test::require_close(tensor, expected.at(key), {.rtol = tolerance, .atol = tolerance});
    }
  }
}

TEST_CASE("initial values have PyTorch's distributions", "[device]") {
  manual_seed(2);
  const StateDict actual = initial_values();
  const StateDict expected = test::read_fixture("layers", "quantiles/");
  REQUIRE(test::names_in(actual) == test::names_in(expected));
  for (const auto& [name, tensor] : actual) {
    INFO(name);
    std::vector<double> values = tensor.to_vector<double>();
    std::sort(values.begin(), values.end());
    std::vector<double> quantiles;
    for (const size_t percent : {2U, 16U, 50U, 84U, 98U}) quantiles.push_back(values[values.size() * percent / 100]);
    // With some 50,000 values on each side, this is four standard errors of a normal's outer quantiles.
    const double margin = 0.02 * (quantiles.back() - quantiles.front());
    test::require_close(expected.at(name), quantiles, {.atol = margin});
  }
}

TEST_CASE("orthogonal_ makes the fewer of the rows and the columns orthonormal", "[device]") {
  const Shape shape = GENERATE(Shape{3, 7}, Shape{7, 3}, Shape{3, 2, 2, 2});
  const TensorOptions options = {.dtype = DType::f64, .device = test::device()};
  const Tensor matrix = nn::init::orthogonal_(empty(shape, options), 2).flatten(1);
  const Tensor wide = shape[0] == 3 ? matrix : matrix.t();
  test::require_close(matmul(wide, wide.t()), 4 * eye(3, options), {.atol = 1e-12});
}

TEST_CASE("an embedding's padding row starts as zeros") {
  const nn::Embedding layer(4, 3, {.padding_idx = 2});
  CHECK((layer.weight == 0).all(1).to_vector<bool>() == std::vector<bool>{false, false, true, false});
}

TEST_CASE("dirac_ makes a convolution pass its input through", "[device]") {
  nn::Conv2d conv(2, 5, 3, {.padding = 1, .bias = false});
  conv.to(test::device());
  const Tensor x = test::noise({1, 2, 4, 4}, 1, DType::f32);
  const Tensor before = conv(x).detach();
  nn::init::dirac_(conv.weight, /*keep_rest=*/true);
  test::require_close(conv(x), cat({x, before.slice(1, 2)}, 1));
  nn::init::dirac_(conv.weight);
  test::require_close(conv(x), pad(x, {0, 0, 0, 0, 0, 3}));
  REQUIRE_ERROR(nn::init::dirac_(ones({2, 2})), "dirac_", "[2, 2]");
}

TEST_CASE("whitening_ gives orthogonal filters whose outputs are uncorrelated, with unit variance", "[device]") {
  const Tensor images = test::noise({20, 3, 6, 7}, 1).cumsum(1).cumsum(3) + 0.3;
  const Tensor filters = nn::init::whitening_(empty({24, 3, 2, 2}, images.options()), images, 1e-14);
  test::require_close(filters.slice(0, 12), -filters.slice(0, 0, 12), {.atol = 0});
  const Tensor outputs = conv2d(images, filters.slice(0, 0, 12)).transpose(0, 1).flatten(1);
  test::require_close(matmul(outputs, outputs.t()) / outputs.size(1), eye(12), {.atol = 1e-10});
  const Tensor rows = filters.slice(0, 0, 12).flatten(1);
  const Tensor lengths = rows.norm(1, true);
  test::require_close(matmul(rows / lengths, (rows / lengths).t()), eye(12), {.atol = 1e-10});
  CHECK(equal(lengths, lengths.sort(0).values));

  // Patches of one value, all 2: the eigenvalue is 4.
  test::require_close(nn::init::whitening_(empty({1, 1, 1, 1}), full({3, 1, 2, 2}, 2.0), 5), {1.0 / 3});
  REQUIRE_ERROR(nn::init::whitening_(empty({5, 3, 2, 2}), images), "[5, 3, 2, 2]", "12 values");
}

}  // namespace layers_parity
