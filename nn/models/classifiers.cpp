#include "nn/models/classifiers.h"

#include "autograd/ops/elementwise.h"
#include "core/errors/require.h"
#include "nn/containers.h"
#include "nn/convolution.h"
#include "nn/linear.h"
#include "nn/normalization.h"

namespace tessera::nn::models {
namespace {

int64_t classes_of(std::string_view model, const ClassifierOptions& options) {
  return detail::require_positive(model, "num_classes", options.num_classes);
}

struct ConvUnit : Module {
  ConvUnit(int64_t inputs, int64_t outputs)
      : conv(add<Conv2d>("conv", inputs, outputs, 3, {.padding = 1, .bias = false})),
        bn(add<BatchNorm>("bn", outputs)) {}

  Tensor forward(const Tensor& x) override { return relu(bn(conv(x))); }

  Conv2d& conv;
  BatchNorm& bn;
};

}  // namespace

MLP::MLP(const Options& options) {
  Linear& fc1 = add<Linear>("fc1", 3072, 1000);
  Linear& fc2 = add<Linear>("fc2", 1000, 1000);
  Linear& fc3 = add<Linear>("fc3", 1000, classes_of("MLP", options));
  add_segment({"fc1"}, [&fc1](const Tensor& x) { return relu(fc1(x.flatten(1))); });
  add_segment({"fc2"}, [&fc2](const Tensor& x) { return relu(fc2(x)); });
  add_segment({"fc3"}, [&fc3](const Tensor& x) { return fc3(x); });
}

ConvNet::ConvNet(const Options& options) {
  const auto add_convolution = [this](const std::string& name, int64_t inputs, int64_t outputs) {
    Conv2d& conv = add<Conv2d>(name, inputs, outputs, 5);
    add_segment({name}, [&conv](const Tensor& x) { return max_pool2d(relu(conv(x)), 2); });
  };
  add_convolution("conv1", 3, 6);
  add_convolution("conv2", 6, 16);
  Linear& fc1 = add<Linear>("fc1", 400, 120);
  Linear& fc2 = add<Linear>("fc2", 120, 84);
  Linear& fc3 = add<Linear>("fc3", 84, classes_of("ConvNet", options));
  add_segment({"fc1"}, [&fc1](const Tensor& x) { return relu(fc1(x.flatten(1))); });
  add_segment({"fc2"}, [&fc2](const Tensor& x) { return relu(fc2(x)); });
  add_segment({"fc3"}, [&fc3](const Tensor& x) { return fc3(x); });
}

ResNet9::ResNet9(const Options& options) {
  const auto add_down = [this](const std::string& name, int64_t inputs) {
    ConvUnit& unit = add<ConvUnit>(name, inputs, 2 * inputs);
    add_segment({name}, [&unit](const Tensor& x) { return max_pool2d(unit(x), 2); });
  };
  const auto add_residual = [this](const std::string& name, int64_t width) {
    Sequential& branch = add<Sequential>(name);
    branch.append<ConvUnit>(width, width);
    branch.append<ConvUnit>(width, width);
    add_segment({name}, [&branch](const Tensor& x) { return x + branch(x); });
  };

  ConvUnit& stem = add<ConvUnit>("stem", 3, 64);
  add_segment({"stem"}, [&stem](const Tensor& x) { return stem(x); });
  add_down("down1", 64);
  add_residual("res1", 128);
  add_down("down2", 128);
  add_down("down3", 256);
  add_residual("res3", 512);
  Linear& head = add<Linear>("head", 512, classes_of("ResNet9", options), {.bias = false});
  add_segment({"head"}, [&head](const Tensor& x) { return head(max_pool2d(x, 4).flatten(1)) * 0.125; }, false);
}

}  // namespace tessera::nn::models
