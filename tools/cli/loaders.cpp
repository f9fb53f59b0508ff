#include "tools/cli/loaders.h"

#include "core/fail.h"
#include "data/cifar10.h"
#include "data/shapes.h"
#include "tools/cli/models.h"
#include "tools/cli/words.h"
#include "tools/trainer/progress.h"

namespace tessera::cli {
namespace {

constexpr int64_t stored_size = 32;

data::Transform image_transform(const Settings& settings, bool augment) {
  const DType dtype = settings.precision == "fp64" ? DType::f64 : DType::f32;
  // Normalising comes first, so that crops are padded with the mean colour.
  std::vector<data::Transform> steps = {data::Normalize({0.5}, {0.5}, {.dtype = dtype})};
  if (augment && settings.crop_padding > 0) {
    steps.emplace_back(data::RandomCrop(stored_size, {.padding = settings.crop_padding}));
  }
  if (augment && settings.flip) steps.emplace_back(data::RandomHorizontalFlip());
  if (const int64_t size = model_spec(settings.model).image_size; size != stored_size) {
    steps.emplace_back(data::Resize(size, {.interpolation = data::InterpolationMode::bicubic}));
  }
  return data::Compose(std::move(steps));
}

}  // namespace

bool is_named_dataset(const std::string& data) { return canonical(data) == "shapes" || canonical(data) == "cifar10"; }

data::Splits load_data(const Settings& settings, bool test_only) {
  if (canonical(settings.data) == "shapes") return data::shapes();
  if (canonical(settings.data) == "cifar10") {
    return data::cifar10({.test_only = test_only, .progress = train::download_progress("CIFAR-10")});
  }
  std::error_code ignored;
  const auto guess = nearest(settings.data, {"cifar10", "shapes"});
  if (guess && !std::filesystem::exists(settings.data, ignored)) {
    detail::fail<InputError>("--data: {} does not exist; did you mean {}?", settings.data, *guess);
  }
  return data::load_cifar10(settings.data, {.test_only = test_only});
}

data::DataLoader train_loader(const data::TensorDataset& images, const Settings& settings, Device device) {
  if (settings.batch_size > images.size()) {
    detail::fail<InputError>("--batch-size: {} is more than the {} training images in {}", settings.batch_size,
                             images.size(), settings.data);
  }
  return data::DataLoader(images, {.batch_size = settings.batch_size,
                                   .shuffle = settings.shuffle,
                                   .drop_last = true,
                                   .seed = static_cast<uint64_t>(settings.seed),
                                   .device = device,
                                   .transform = image_transform(settings, true)});
}

data::DataLoader test_loader(const data::TensorDataset& images, const Settings& settings, Device device) {
  return data::DataLoader(
      images,
      {.batch_size = settings.eval_batch_size, .device = device, .transform = image_transform(settings, false)});
}

}  // namespace tessera::cli
