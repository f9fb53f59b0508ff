#pragma once

#include "classifiers.h"

namespace tessera::nn::models {

/// He, Zhang, Ren and Sun's residual network, for images of any size, with the parameter names of torchvision and timm:
/// conv1, bn1, layer1 to layer4, and fc.
class ResNet18 : public Segmented {
 public:
  using Options = ClassifierOptions;
  explicit ResNet18(const Options& options = {});
};

}  // namespace tessera::nn::models
