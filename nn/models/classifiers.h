#pragma once

#include "../segmented.h"

// Classifiers of [N, 3, 32, 32] images. Use `get_submodule` to access their layers by name.
namespace tessera::nn::models {

struct ClassifierOptions {
  int64_t num_classes = 10;
};

/// An MLP: fc1 (3072 to 1000), fc2 (1000 to 1000) and fc3 (1000 to the classes), and ReLU between them.
class MLP : public Segmented {
 public:
  using Options = ClassifierOptions;
  explicit MLP(const Options& options = {});
};

/// LeNet: 5x5 convolutions conv1 and conv2, each with ReLU and pooling, then fc1, fc2 and fc3.
class ConvNet : public Segmented {
 public:
  using Options = ClassifierOptions;
  explicit ConvNet(const Options& options = {});
};

/// David Page's nine-layer residual network: stem, down1, res1, down2, down3, res3 and head.
class ResNet9 : public Segmented {
 public:
  using Options = ClassifierOptions;
  explicit ResNet9(const Options& options = {});
};

}  // namespace tessera::nn::models
