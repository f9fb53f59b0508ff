#include "tools/cli/vision/models.h"

#include <algorithm>
#include <array>

#include "core/errors/fail.h"
#include "nn/models/classifiers.h"
#include "nn/models/resnet.h"
#include "nn/models/vit.h"
#include "tools/cli/options/words.h"
#include "tools/cli/vision/speedrun.h"

namespace tessera::cli {
namespace {

using namespace nn::models;

template <class Model>
std::unique_ptr<nn::Module> make_classifier(const Settings& settings) {
  return std::make_unique<Model>(ClassifierOptions{.num_classes = settings.num_classes()});
}

/// `sizes` gives those that the settings leave open.
std::unique_ptr<nn::Module> make_transformer(const Settings& settings, const ViTOptions& sizes) {
  ViTOptions options = settings.vit;
  options.gelu = settings.gelu == "erf" ? GeluForm::erf : GeluForm::tanh;
  options.image_size = image_size(settings);
  options.num_classes = settings.num_classes();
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
  return make_transformer(settings, {.patch_size = 16, .width = 384, .num_heads = 6});
}

std::unique_ptr<nn::Module> make_vit_base(const Settings& settings) {
  return make_transformer(settings, {.patch_size = 16, .width = 768, .num_heads = 12});
}

std::unique_ptr<nn::Module> make_speedrun(const Settings& settings) {
  return speedrun::make_model(settings.num_classes());
}

constexpr std::array specs = {
    ModelSpec{"mlp", 32, "fc3", "sgd", 20, 128, 0.05, make_classifier<MLP>},
    ModelSpec{"convnet", 32, "fc3", "sgd", 20, 128, 0.05, make_classifier<ConvNet>},
    ModelSpec{"resnet9", 32, "head", "sgd", 24, 512, 0.4, make_classifier<ResNet9>},
    ModelSpec{"vit", 32, "head", "adamw", 50, 512, 1e-3, make_vit},
    ModelSpec{"vit-small", 224, "head", "adamw", 50, 128, 5e-4, make_vit_small},
    ModelSpec{"vit-base", 224, "head", "adamw", 10, 64, 1e-4, make_vit_base},
    ModelSpec{"resnet18", 224, "fc", "adamw", 10, 64, 1e-3, make_classifier<ResNet18>},
    ModelSpec{"speedrun", 32, "head", "sgd", 20, 512, 0.4, make_speedrun},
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

int64_t image_size(const Settings& settings) {
  const int64_t usual = model_spec(settings.model).image_size;
  return settings.takes_any_image_size() ? settings.image_size.value_or(usual) : usual;
}

}  // namespace tessera::cli
