#pragma once

#include <memory>

#include "nn/module.h"
#include "optim/muon.h"

// The parts of the speedrun that are not general flags.
namespace tessera::cli::vision::speedrun {

std::unique_ptr<nn::Module> make_model(int64_t classes);

/// Sets the frozen first layer from normalised images.
void whiten(const nn::ModuleBase& model, const Tensor& images);

/// Muon for the filters and SGD for the rest. The weight decay in `options` is per image, and applies only to the rest.
std::unique_ptr<optim::Optimizer> make_optimizer(const nn::ModuleBase& model, const optim::MuonOptions& options,
                                                 int64_t batch_size, int64_t steps);

}  // namespace tessera::cli::vision::speedrun
