#include "tools/cli/vision/loaders.h"

#include <cmath>

#include "distributed/launch/placement.h"
#include "tools/cli/vision/models.h"
#include "tools/trainer/forward.h"

namespace tessera::cli {
namespace {

constexpr data::ResizeOptions bicubic{.interpolation = data::InterpolationMode::bicubic};

data::Normalize normalize(const Settings& settings) {
  const auto [mean, deviation] = channel_statistics(settings.normalize);
  return {mean, deviation, {.dtype = settings.precision == "fp64" ? DType::f64 : DType::f32}};
}

data::RandAugment rand_augment(const Settings& settings) {
  data::RandAugmentOptions options = settings.rand_augment;
  for (size_t i = 0; i < options.fill.size(); ++i)
    options.fill[i] = std::lround(255 * channel_statistics(settings.normalize).mean[i]);
  return data::RandAugment(options);
}

data::Transform train_transform(const Settings& settings, int64_t stored_size) {
  const int64_t size = image_size(settings);
  const data::Transform flip =
      settings.alternate_flips ? data::Transform(data::AlternatingFlip()) : data::RandomHorizontalFlip();
  const data::PaddingMode padding = settings.crop_reflect ? data::PaddingMode::reflect : data::PaddingMode::constant;
  const auto [brightness, contrast, saturation] = settings.jitter;
  const bool edits = settings.rand_augment.num_ops > 0;
  std::vector<data::Transform> steps;
  if (settings.resized_crop) steps.emplace_back(data::RandomResizedCrop(size, settings.resized_crops));
  if (settings.flip && edits) steps.push_back(flip);
  if (edits) steps.emplace_back(rand_augment(settings));
  if (brightness + contrast + saturation > 0) steps.emplace_back(data::ColorJitter(settings.jitter));
  // Normalising comes first, so that crops are padded with the mean colour. A flip after the crop shares its pass.
  steps.emplace_back(normalize(settings));
  if (settings.crop_padding > 0) {
    steps.emplace_back(data::RandomCrop(settings.resized_crop ? size : stored_size,
                                        {.padding = settings.crop_padding, .padding_mode = padding}));
  }
  if (settings.flip && !edits) steps.push_back(flip);
  steps.emplace_back(data::Resize(size, bicubic));
  if (settings.erase > 0) {
    steps.emplace_back(data::RandomErasing(
        {.p = settings.erase, .scale = {0.02, 1.0 / 3}, .ratio = {0.3, 1 / 0.3}, .value = std::nullopt}));
  }
  return data::Compose(std::move(steps));
}

data::Shard shard_of(const dist::Mesh& mesh) {
  const dist::ProcessGroup& samples = detail::groups_of(mesh).samples;
  return {samples.rank(), samples.size()};
}

// Not the thread count: torchrun sets OMP_NUM_THREADS to 1, which would leave a GPU with one decoder.
int worker_count(const ImageSets& images, const Settings& settings, const dist::Mesh& mesh) {
  if (!images.file_name) return 0;
  const std::optional<int64_t> given = settings.workers ? settings.workers : settings.threads;
  return given ? static_cast<int>(*given) : detail::share_of_cores(mesh.all());
}

}  // namespace

ChannelStatistics channel_statistics(const std::string& name) {
  if (name == "imagenet") return {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};
  if (name == "cifar10") return {{0.4914, 0.4822, 0.4465}, {0.2470, 0.2435, 0.2616}};
  return {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}};
}

data::Transform test_transform(const Settings& settings) {
  const int64_t size = image_size(settings);
  const int64_t enlarged = stored_side(settings);
  if (enlarged == size) return data::Compose({normalize(settings), data::Resize(size, bicubic)});
  return data::Compose({data::Resize(enlarged, bicubic), data::CenterCrop(size), normalize(settings)});
}

data::DataLoader train_loader(const ImageSets& images, const Settings& settings, const dist::Mesh& mesh,
                              Device device) {
  data::PairTransform mix;
  if (settings.mixes()) mix = data::Mixup(settings.num_classes(), settings.mixup);
  return data::DataLoader(images.train, {.batch_size = settings.batch_size,
                                         .shuffle = settings.shuffle,
                                         .drop_last = true,
                                         .seed = static_cast<uint64_t>(settings.seed),
                                         .shard = shard_of(mesh),
                                         .device = device,
                                         .transform = train_transform(settings, images.side),
                                         .num_workers = worker_count(images, settings, mesh),
                                         .mix = mix});
}

data::DataLoader test_loader(const ImageSets& images, const Settings& settings, const dist::Mesh& mesh, Device device) {
  return data::DataLoader(images.test, {.batch_size = settings.eval_batch_size,
                                        .shard = shard_of(mesh),
                                        .device = device,
                                        .transform = test_transform(settings),
                                        .num_workers = worker_count(images, settings, mesh)});
}

Tensor sample_images(const ImageSets& images, int64_t count, const Settings& settings, Device device) {
  return data::DataLoader(images.train, {.batch_size = count,
                                         .shuffle = true,
                                         .seed = 0,
                                         .device = device,
                                         .transform = test_transform(settings),
                                         .keep_on_device = false})
      .next()[0];
}

train::TestViews test_views(const Settings& settings) {
  if (settings.tta == "none") return train::TestViews::one;
  return settings.tta == "flip" ? train::TestViews::mirrored : train::TestViews::shifted;
}

train::Task task_for(nn::Module& model, const Settings& settings) {
  train::Task task = train::classification(settings.label_smoothing);
  if (settings.tta == "none") return task;
  task.test_forward = detail::MeanOverViews{&model, test_views(settings)};
  return task;
}

}  // namespace tessera::cli
