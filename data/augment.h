#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "transforms.h"

// Strong augmentations, as used to train vision transformers.
namespace tessera::data {

/// A range: {minimum, maximum}.
using Bounds = std::array<double, 2>;

struct RandomResizedCropOptions {
  Bounds scale = {0.08, 1};           ///< The crop's fraction of the image's area.
  Bounds ratio = {3.0 / 4, 4.0 / 3};  ///< The crop's width divided by its height.
  InterpolationMode interpolation = InterpolationMode::bilinear;
};

/// Crops a random box from each image and resizes it. The dtype is preserved.
class RandomResizedCrop {
 public:
  explicit RandomResizedCrop(Size2 size, const RandomResizedCropOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  Size2 size_;
  RandomResizedCropOptions options_;
};

struct RandAugmentOptions {
  int64_t num_ops = 2;
  double magnitude = 9;  ///< From 0 to 10. Each use adds Gaussian noise with deviation `magnitude_std`.
  double magnitude_std = 0.5;
  double p = 0.5;                                 ///< The probability that a chosen operation is applied.
  std::array<uint8_t, 3> fill = {128, 128, 128};  ///< The colour of pixels that a geometric operation uncovers.
};

/// Applies random operations to each u8 RGB image, out of fifteen colour and geometry operations that match Pillow's.
class RandAugment {
 public:
  explicit RandAugment(const RandAugmentOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  RandAugmentOptions options_;
};

/// For a setting x, each image gets a random factor from [max(0, 1 - x), 1 + x].
struct ColorJitterOptions {
  double brightness = 0;
  double contrast = 0;
  double saturation = 0;
};

/// Changes the brightness, contrast and saturation of RGB images, in that order. Images are u8, or floating point in
/// [0, 1]. The dtype is preserved.
class ColorJitter {
 public:
  explicit ColorJitter(const ColorJitterOptions& options);
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  ColorJitterOptions options_;
};

struct RandomErasingOptions {
  double p = 0.5;
  Bounds scale = {0.02, 0.33};
  Bounds ratio = {0.3, 3.3};
  std::optional<double> value = 0;  ///< `std::nullopt` fills with standard normal noise, for normalised images.
};

/// Overwrites a random box of an image.
class RandomErasing {
 public:
  explicit RandomErasing(const RandomErasingOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  RandomErasingOptions options_;
};

struct MixupOptions {
  /// Each batch draws its mixing ratio from Beta(alpha, alpha). An alpha of 0 turns that kind of mixing off.
  double mixup_alpha = 0.8;
  double cutmix_alpha = 1;
  double p = 1;           ///< The probability that a batch is mixed.
  double cutmix_p = 0.5;  ///< The probability of CutMix when both kinds are on.
};

/// Mixup and CutMix, for `DataLoaderOptions::mix`. It mixes floating-point images with their partners, and turns the
/// labels in the second tensor into [N, classes] probabilities. The global batch size must be even.
class Mixup {
 public:
  explicit Mixup(int64_t num_classes, const MixupOptions& options = {});
  void operator()(Batch& batch, const Batch& partners, const Draws& draws) const;

 private:
  int64_t num_classes_;
  MixupOptions options_;
};

}  // namespace tessera::data
