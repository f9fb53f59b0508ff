#pragma once

#include <memory>

#include "data/transforms.h"
#include "distributed/parallel.h"
#include "nn/module.h"
#include "tools/cli/options/settings.h"
#include "tools/trainer/task.h"

namespace tessera::cli::vision {

/// The views that `--tta` asks for.
train::TestViews test_views(const Settings& settings);

/// Runs `--weights` on one device, and prepares images as `eval` does.
class Classifier {
 public:
  /// The settings' device and classes must be set.
  explicit Classifier(Settings settings);

  /// Takes u8 images [N, 3, side, side], and returns f64 logits on the CPU.
  Tensor logits(const Tensor& images) const;

 private:
  Settings settings_;
  std::unique_ptr<nn::Module> model_;
  dist::Parallel alone_;
  data::Transform prepare_;
};

}  // namespace tessera::cli::vision
