#include "tools/cli/models.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "tools/cli/words.h"

namespace tessera::cli {
namespace {

using namespace nn::models;

template <class Model>
std::unique_ptr<nn::Module> make_classifier(const Settings& /*settings*/) {
  return std::make_unique<Model>();
}

/// `sizes` gives those that the settings leave open.
std::unique_ptr<nn::Module> make_transformer(const Settings& settings, const ViTOptions& sizes) {
  ViTOptions options = settings.vit;
  options.gelu = settings.gelu == "erf" ? GeluForm::erf : GeluForm::tanh;
  options.image_size = sizes.image_size;
  options.patch_size = settings.patch_size.value_or(sizes.patch_size);
  options.width = settings.width.value_or(sizes.width);
  options.num_heads = settings.heads.value_or(sizes.num_heads);
  if (options.width % options.num_heads != 0) {
    detail::fail<InputError>("--heads: {} does not divide --width {}", options.num_heads, options.width);
  }
  if (options.image_size % options.patch_size != 0) {
    detail::fail<InputError>("--patch-size: {} does not divide the {} pixels of {}'s images", options.patch_size,
                             options.image_size, settings.model);
  }
  return std::make_unique<ViT>(options);
}

std::unique_ptr<nn::Module> make_vit(const Settings& settings) { return make_transformer(settings, {}); }

std::unique_ptr<nn::Module> make_vit_small(const Settings& settings) {
  return make_transformer(settings, {.image_size = 224, .patch_size = 16, .width = 384, .num_heads = 6});
}

constexpr std::array specs = {
    ModelSpec{"mlp", 32, "sgd", 20, 128, 0.05, make_classifier<MLP>},
    ModelSpec{"convnet", 32, "sgd", 20, 128, 0.05, make_classifier<ConvNet>},
    ModelSpec{"resnet9", 32, "sgd", 24, 512, 0.4, make_classifier<ResNet9>},
    ModelSpec{"vit", 32, "adamw", 50, 512, 1e-3, make_vit},
    ModelSpec{"vit-small", 224, "adamw", 50, 128, 5e-4, make_vit_small},
};

}  // namespace

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  names.reserve(specs.size());
  for (const ModelSpec& spec : specs) names.emplace_back(spec.name);
  return names;
}

const ModelSpec& model_spec(const std::string& name) {
  const std::string chosen = choose(name, model_names(), "model");
  return *std::find_if(specs.begin(), specs.end(), [&](const ModelSpec& spec) { return chosen == spec.name; });
}

}  // namespace tessera::cli
