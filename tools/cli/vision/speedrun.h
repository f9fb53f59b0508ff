#pragma once

#include <memory>

#include "nn/module.h"
#include "optim/muon.h"

// The parts of the speedrun that are not general flags.
namespace tessera::cli::speedrun {

std::unique_ptr<nn::Module> make_model(int64_t classes);

/// How many training images `whiten` wants.
inline constexpr int64_t whitening_images = 5000;
/// Sets the frozen first layer, from normalised images.
void whiten(const nn::ModuleBase& model, const Tensor& images);

struct Training {
  optim::MuonOptions filters;  ///< Its weight decay is that of the other parameters, for each image.
  int64_t batch_size = 0;
  int64_t steps = 0;
};

std::unique_ptr<optim::Optimizer> make_optimizer(const nn::ModuleBase& model, const Training& training);

}  // namespace tessera::cli::speedrun
