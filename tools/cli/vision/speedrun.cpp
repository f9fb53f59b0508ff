// CIFAR-10 to 94% in eight epochs, from the public API alone. The network and the recipe are Keller Jordan's
// (cifar10-airbench), which builds on work by David Page and by tysam-code. options.cpp has its batches and
// augmentation.

#include "tools/cli/vision/speedrun.h"

#include <numbers>

#include "tessera.h"

namespace tessera::cli::vision::speedrun {
namespace {

struct Block : nn::Module {
  Block(int64_t inputs, int64_t outputs)
      : conv1(convolution("conv1", inputs, outputs)),
        norm1(norm("norm1", outputs)),
        conv2(convolution("conv2", outputs, outputs)),
        norm2(norm("norm2", outputs)) {}

  Tensor forward(const Tensor& x) override { return gelu(norm2(conv2(gelu(norm1(max_pool2d(conv1(x), 2)))))); }

  /// It starts by passing its input through, beside any further, random filters.
  nn::Conv2d& convolution(const std::string& name, int64_t inputs, int64_t outputs) {
    nn::Conv2d& conv = add<nn::Conv2d>(name, inputs, outputs, 3, {.padding = 1, .bias = false});
    nn::init::dirac_(conv.weight, /*keep_rest=*/true);
    return conv;
  }

  /// Its scale stays at 1.
  nn::BatchNorm& norm(const std::string& name, int64_t channels) {
    nn::BatchNorm& layer = add<nn::BatchNorm>(name, channels, {.eps = 1e-12, .momentum = 0.4});
    layer.weight.requires_grad_(false);
    return layer;
  }

  nn::Conv2d& conv1;
  nn::BatchNorm& norm1;
  nn::Conv2d& conv2;
  nn::BatchNorm& norm2;
};

struct SpeedrunNet : nn::Segmented {
  explicit SpeedrunNet(int64_t classes) {
    int64_t width = 24;
    nn::Conv2d& stem = add<nn::Conv2d>("whiten", 3, width, 2);
    stem.weight.requires_grad_(false);
    add_segment({"whiten"}, [&stem](const Tensor& x) { return gelu(stem(x)); }, /*is_layer=*/false);

    auto& blocks = add<nn::ModuleList<Block>>("blocks");
    for (const int64_t outputs : {64, 256, 256}) {
      const std::string name = "blocks." + std::to_string(blocks.size());
      add_segment({name}, [&block = blocks.append(width, outputs)](const Tensor& x) { return block(x); });
      width = outputs;
    }

    nn::Linear& head = add<nn::Linear>("head", width, classes, {.bias = false});
    nn::init::uniform_(head.weight, -std::numbers::sqrt3, std::numbers::sqrt3);  // A standard deviation of 1.
    add_segment(
        {"head"}, [&head, width](const Tensor& x) { return head(max_pool2d(x, 3).flatten(1)) / width; },
        /*is_layer=*/false);
  }
};

}  // namespace

std::unique_ptr<nn::Module> make_model(int64_t classes) { return std::make_unique<SpeedrunNet>(classes); }

void whiten(const nn::ModuleBase& model, const Tensor& images) {
  nn::init::whitening_(model.get_parameter("whiten.weight"), images, 5e-4);
}

std::unique_ptr<optim::Optimizer> make_optimizer(const nn::ModuleBase& model, const optim::MuonOptions& options,
                                                 int64_t batch_size, int64_t steps) {
  std::vector<Tensor> filters;
  std::vector<Tensor> biases;
  for (const Tensor& parameter : model.get_submodule("blocks").parameters()) {
    if (parameter.requires_grad()) (parameter.dim() == 4 ? filters : biases).push_back(parameter);
  }
  optim::MuonOptions muon = options;
  muon.weight_decay = 0;
  muon.ns_steps = 3;
  muon.normalize_weights = true;

  // The published rates are for a loss that is summed over the batch, and here it is a mean.
  const auto group = [&](std::vector<Tensor> parameters, double rate, optim::Schedule schedule = {}) {
    return optim::ParamGroup{std::move(parameters), rate * static_cast<double>(batch_size), options.weight_decay / rate,
                             std::move(schedule)};
  };
  const optim::Schedule three_of_eight_epochs = optim::linear_schedule((3 * steps + 7) / 8);
  const optim::ParamGroups others{group({model.get_parameter("whiten.bias")}, 0.053, three_of_eight_epochs),
                                  group(biases, 0.053), group({model.get_parameter("head.weight")}, 0.67)};
  return std::make_unique<optim::Combined>(std::vector{
      optim::part<optim::Muon>(filters, muon), optim::part<optim::SGD>(others, {.momentum = 0.85, .nesterov = true})});
}

}  // namespace tessera::cli::vision::speedrun
