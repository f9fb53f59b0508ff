#pragma once

#include <memory>

#include "data/transforms.h"
#include "distributed/parallel.h"
#include "nn/module.h"
#include "tools/cli/options/settings.h"

namespace tessera::cli {

/// `--weights` on one device, with the image preparation that `eval` uses.
class Classifier {
 public:
  /// The settings have their device and classes.
  explicit Classifier(Settings settings);

  /// From u8 images [N, 3, side, side]; f64, on the CPU.
  Tensor logits(const Tensor& images) const;

 private:
  Settings settings_;
  std::unique_ptr<nn::Module> model_;
  dist::Parallel alone_;
  data::Transform prepare_;
};

}  // namespace tessera::cli
