#include "tools/cli/models.h"

#include <algorithm>
#include <array>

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

ViTOptions vit_options(const Settings& settings) {
  ViTOptions options = settings.vit;
  options.gelu = settings.gelu == "erf" ? GeluForm::erf : GeluForm::tanh;
  return options;
}

std::unique_ptr<nn::Module> make_vit(const Settings& settings) { return std::make_unique<ViT>(vit_options(settings)); }

std::unique_ptr<nn::Module> make_vit_small(const Settings& settings) {
  ViTOptions options = vit_options(settings);
  options.image_size = 224;
  options.patch_size = 16;
  options.width = 384;
  options.num_heads = 6;
  return std::make_unique<ViT>(options);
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
