#include "nn/models/resnet.h"

#include "autograd/ops/elementwise.h"
#include "core/errors/require.h"
#include "nn/containers.h"
#include "nn/convolution.h"
#include "nn/init.h"
#include "nn/linear.h"
#include "nn/normalization.h"

namespace tessera::nn::models {
namespace {

std::shared_ptr<Conv2d> convolution(int64_t inputs, int64_t outputs, int64_t kernel, int64_t stride) {
  auto conv = std::make_shared<Conv2d>(inputs, outputs, kernel,
                                       Conv2dOptions{.stride = stride, .padding = kernel / 2, .bias = false});
  init::kaiming_normal_(conv->weight, 0, init::FanMode::fan_out);
  return conv;
}

/// A block that adds channels also halves the resolution.
struct BasicBlock : Module {
  BasicBlock(int64_t inputs, int64_t outputs)
      : conv1(add("conv1", convolution(inputs, outputs, 3, outputs / inputs))),
        bn1(add<BatchNorm>("bn1", outputs)),
        conv2(add("conv2", convolution(outputs, outputs, 3, 1))),
        bn2(add<BatchNorm>("bn2", outputs)) {
    if (inputs == outputs) return;
    downsample = &add<Sequential>("downsample");
    downsample->push_back(convolution(inputs, outputs, 1, 2));
    downsample->append<BatchNorm>(outputs);
  }

  Tensor forward(const Tensor& x) override {
    const Tensor branch = bn2(conv2(relu(bn1(conv1(x)))));
    return relu(branch + (downsample != nullptr ? (*downsample)(x) : x));
  }

  Conv2d& conv1;
  BatchNorm& bn1;
  Conv2d& conv2;
  BatchNorm& bn2;
  Sequential* downsample = nullptr;
};

}  // namespace

ResNet18::ResNet18(const Options& options) {
  int64_t width = 64;
  Conv2d& conv1 = add("conv1", convolution(3, width, 7, 2));
  BatchNorm& bn1 = add<BatchNorm>("bn1", width);
  const auto stem = [&conv1, &bn1](const Tensor& x) {
    return max_pool2d(relu(bn1(conv1(x))), 3, {.stride = 2, .padding = 1});
  };
  add_segment({"conv1", "bn1"}, stem, false);

  for (int number = 1; number <= 4; ++number) {
    auto& layer = add<ModuleList<BasicBlock>>(detail::text("layer{}", number));
    for (int index = 0; index < 2; ++index) {
      const int64_t inputs = width;
      if (number > 1 && index == 0) width *= 2;
      BasicBlock& block = layer.append(inputs, width);
      add_segment({detail::text("layer{}.{}", number, index)}, [&block](const Tensor& x) { return block(x); });
    }
  }

  Linear& fc = add<Linear>("fc", width, detail::require_positive("ResNet18", "num_classes", options.num_classes));
  add_segment({"fc"}, [&fc](const Tensor& x) { return fc(adaptive_avg_pool2d(x, 1).flatten(1)); }, false);
}

}  // namespace tessera::nn::models
