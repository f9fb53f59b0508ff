#pragma once

#include "data/loader.h"
#include "distributed/mesh.h"
#include "nn/module.h"
#include "tools/cli/vision/image_sets.h"
#include "tools/trainer/task.h"

namespace tessera::cli {

struct ChannelStatistics {
  std::vector<double> mean;
  std::vector<double> deviation;
};

/// For a value of `--normalize`.
ChannelStatistics channel_statistics(const std::string& name);

data::Transform test_transform(const Settings& settings);

data::DataLoader train_loader(const ImageSets& images, const Settings& settings, const dist::Mesh& mesh, Device device);
data::DataLoader test_loader(const ImageSets& images, const Settings& settings, const dist::Mesh& mesh, Device device);

/// Up to `count` training images from all over the set, prepared as test images are.
Tensor sample_images(const ImageSets& images, int64_t count, const Settings& settings, Device device);

train::TestViews test_views(const Settings& settings);
/// Classification, with the settings' label smoothing and test-time augmentation.
train::Task task_for(nn::Module& model, const Settings& settings);

}  // namespace tessera::cli
