#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "transforms.h"

// The strong augmentation that vision transformers are trained with.
namespace tessera::data {

/// The least and the greatest.
using Bounds = std::array<double, 2>;

struct RandomResizedCropOptions {
  Bounds scale = {0.08, 1};           ///< The crop's share of the image's area.
  Bounds ratio = {3.0 / 4, 4.0 / 3};  ///< Its width over its height.
  InterpolationMode interpolation = InterpolationMode::bilinear;
};

/// Cuts a random box from each image and resizes it. Keeps the dtype.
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
  double magnitude = 9;  ///< From 0 to 10. Each use adds normal noise of `magnitude_std`.
  double magnitude_std = 0.5;
  double p = 0.5;                                 ///< That an operation, once drawn, is applied.
  std::array<uint8_t, 3> fill = {128, 128, 128};  ///< Of what a rotation, shear or shift uncovers.
};

/// Draws operations for each u8 RGB image from fifteen changes of colour and geometry, which equal Pillow's.
class RandAugment {
 public:
  explicit RandAugment(const RandAugmentOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  RandAugmentOptions options_;
};

/// Each image gets a factor from [max(0, 1 - x), 1 + x] for each x.
struct ColorJitterOptions {
  double brightness = 0;
  double contrast = 0;
  double saturation = 0;
};

/// Changes brightness, contrast and saturation, in that order, of RGB images that are u8 or run from 0 to 1. Keeps the
/// dtype.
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
  std::optional<double> value = 0;  ///< Unset: standard normal noise, for normalised images.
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
  /// A batch keeps a share of each image that is drawn from Beta(alpha, alpha). 0 turns that kind of mixing off.
  double mixup_alpha = 0.8;
  double cutmix_alpha = 1;
  double p = 1;           ///< That a batch is mixed.
  double cutmix_p = 0.5;  ///< That it is by CutMix, where both kinds are on.
};

/// For a loader's `mix`. Blends floating images with their partners (Mixup) or pastes in a box of them (CutMix), and
/// turns the labels in the second tensor into [N, classes] probabilities. The global batch must be even.
class Mixup {
 public:
  explicit Mixup(int64_t num_classes, const MixupOptions& options = {});
  void operator()(Batch& batch, const Batch& partners, const Draws& draws) const;

 private:
  int64_t num_classes_;
  MixupOptions options_;
};

}  // namespace tessera::data
