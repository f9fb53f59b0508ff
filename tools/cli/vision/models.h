#pragma once

#include <memory>
#include <vector>

#include "tools/cli/workload.h"

namespace tessera::cli::vision {

/// An initialisation that needs normalised training images.
struct InitFromImages {
  int64_t count = 0;
  void (*run)(const nn::ModuleBase& model, const Tensor& images) = nullptr;
};

/// A bundled image classifier.
struct ImageModel {
  Model common;
  std::unique_ptr<nn::Module> (&make)(const Settings& settings);
  int64_t image_size = 32;
  bool takes_any_image_size = false;  ///< Whether `--image-size` applies.
  bool is_transformer = false;        ///< Whether `--depth`, `--width` and the other ViT flags apply.
  bool prefers_channels_last = true;
  InitFromImages init{};
};

const std::vector<ImageModel>& image_models();
/// Null unless `--model` names one of them.
const ImageModel* find_image_model(const Settings& settings);
const ImageModel& image_model(const Settings& settings);

/// The side of the model's input, in pixels.
int64_t image_size(const Settings& settings);
std::unique_ptr<nn::Module> make_model(const Settings& settings);

}  // namespace tessera::cli::vision
