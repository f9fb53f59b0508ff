#include "tools/cli/loaders.h"

#include <cmath>

#include "core/fail.h"
#include "core/settings.h"
#include "data/cifar10.h"
#include "data/shapes.h"
#include "distributed/comm/rank_context.h"
#include "tools/cli/models.h"
#include "tools/cli/words.h"
#include "tools/trainer/progress.h"

namespace tessera::cli {
namespace {

constexpr int64_t stored_size = 32;

constexpr data::ResizeOptions bicubic{.interpolation = data::InterpolationMode::bicubic};

struct ChannelStatistics {
  std::vector<double> mean;
  std::vector<double> deviation;
};

ChannelStatistics statistics(const Settings& settings) {
  if (settings.normalize == "imagenet") return {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};
  return {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}};
}

data::Normalize normalize(const Settings& settings) {
  const auto [mean, deviation] = statistics(settings);
  return {mean, deviation, {.dtype = settings.precision == "fp64" ? DType::f64 : DType::f32}};
}

data::RandAugment rand_augment(const Settings& settings) {
  data::RandAugmentOptions options = settings.rand_augment;
  for (size_t i = 0; i < options.fill.size(); ++i) options.fill[i] = std::lround(255 * statistics(settings).mean[i]);
  return data::RandAugment(options);
}

data::Transform train_transform(const Settings& settings) {
  const int64_t size = model_spec(settings.model).image_size;
  const bool edits = settings.rand_augment.num_ops > 0;
  std::vector<data::Transform> steps;
  if (settings.resized_crop) steps.emplace_back(data::RandomResizedCrop(size, settings.resized_crops));
  if (settings.flip && edits) steps.emplace_back(data::RandomHorizontalFlip());
  if (edits) steps.emplace_back(rand_augment(settings));
  // Normalising comes first, so that crops are padded with the mean colour. A flip after the crop shares its pass.
  steps.emplace_back(normalize(settings));
  if (settings.crop_padding > 0) {
    steps.emplace_back(
        data::RandomCrop(settings.resized_crop ? size : stored_size, {.padding = settings.crop_padding}));
  }
  if (settings.flip && !edits) steps.emplace_back(data::RandomHorizontalFlip());
  steps.emplace_back(data::Resize(size, bicubic));
  if (settings.erase > 0) {
    steps.emplace_back(data::RandomErasing(
        {.p = settings.erase, .scale = {0.02, 1.0 / 3}, .ratio = {0.3, 1 / 0.3}, .value = std::nullopt}));
  }
  return data::Compose(std::move(steps));
}

data::Transform test_transform(const Settings& settings) {
  const int64_t size = model_spec(settings.model).image_size;
  const auto enlarged = static_cast<int64_t>(static_cast<double>(size) / settings.eval_crop);
  if (enlarged == size) return data::Compose({normalize(settings), data::Resize(size, bicubic)});
  return data::Compose({data::Resize(enlarged, bicubic), data::CenterCrop(size), normalize(settings)});
}

data::Shard shard_of(const dist::Mesh& mesh) { return {mesh.data().rank(), mesh.data().size()}; }

}  // namespace

bool is_named_dataset(const std::string& data) { return canonical(data) == "shapes" || canonical(data) == "cifar10"; }

data::Splits load_data(const Settings& settings, bool test_only) {
  detail::Context apart(detail::state_for_rank(Device::cpu(), get_num_threads()));
  const detail::ContextGuard guard(apart);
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

data::DataLoader train_loader(const data::TensorDataset& images, const Settings& settings, const dist::Mesh& mesh,
                              Device device) {
  data::PairTransform mix;
  if (settings.mixes()) mix = data::Mixup(std::ssize(images.classes()), settings.mixup);
  return data::DataLoader(images, {.batch_size = settings.batch_size,
                                   .shuffle = settings.shuffle,
                                   .drop_last = true,
                                   .seed = static_cast<uint64_t>(settings.seed),
                                   .shard = shard_of(mesh),
                                   .device = device,
                                   .transform = train_transform(settings),
                                   .mix = mix});
}

data::DataLoader test_loader(const data::TensorDataset& images, const Settings& settings, const dist::Mesh& mesh,
                             Device device) {
  return data::DataLoader(images, {.batch_size = settings.eval_batch_size,
                                   .shard = shard_of(mesh),
                                   .device = device,
                                   .transform = test_transform(settings)});
}

}  // namespace tessera::cli
