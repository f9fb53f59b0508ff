#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "../core/random.h"
#include "batch.h"

namespace tessera::data {

/// The random numbers of one transform at one step. `place` is a sample's index in the global batch,
/// `batch.first_sample + i`, so a sample gets the same numbers however the batch is split.
class Draws {
 public:
  /// The `place` for choices that all samples of the global batch share.
  static constexpr int64_t whole_batch = -1;

  Draws(uint64_t seed, int64_t step);

  /// Returns a number in [0, 1). Different values of `draw` give independent numbers.
  double uniform(int64_t place, int64_t draw = 0) const;
  /// Returns an integer in [0, count).
  int64_t integer(int64_t count, int64_t place, int64_t draw = 0) const;
  /// Returns a generator for random tensors.
  Generator generator(int64_t place) const;
  /// Returns independent numbers for a nested transform.
  Draws fork(int64_t index) const;

 private:
  uint64_t seed_;
  uint64_t stream_;
};

/// Replaces tensors of a batch, on the batch's device. It must not modify them in place, because they may be views.
using Transform = std::function<void(Batch& batch, const Draws& draws)>;

/// Combines each sample with its partner: sample i of a global batch of N is paired with sample N - 1 - i. Row i of
/// `partners` is the partner of row i of `batch`, even if it belongs to another rank.
using PairTransform = std::function<void(Batch& batch, const Batch& partners, const Draws& draws)>;

/// Applies transforms in order. A crop that is directly followed by a flip is fused with it.
class Compose {
 public:
  explicit Compose(std::vector<Transform> transforms);
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  std::vector<Transform> transforms_;
};

// The transforms below replace the first tensor, which holds [N, C, H, W] images. Crops and flips preserve the dtype.

enum class PaddingMode : uint8_t { constant, reflect };

struct RandomCropOptions {
  Size2 padding = 0;  ///< Added on each side.
  double fill = 0;    ///< In the images' current units: after Normalize, 0 is the mean colour.
  PaddingMode padding_mode = PaddingMode::constant;
};

class RandomCrop {
 public:
  explicit RandomCrop(Size2 size, const RandomCropOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

  Size2 size() const { return size_; }
  const RandomCropOptions& options() const { return options_; }

 private:
  Size2 size_;
  RandomCropOptions options_;
};

/// Crops the centre of each image. Smaller images are padded with zeros.
class CenterCrop {
 public:
  explicit CenterCrop(Size2 size);
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  Size2 size_;
};

class RandomHorizontalFlip {
 public:
  explicit RandomHorizontalFlip(double p = 0.5);
  void operator()(Batch& batch, const Draws& draws) const;

  double p() const { return p_; }

 private:
  double p_;
};

/// Mirrors half of the images in one epoch and the other half in the next, so that two epochs show both views of each.
class AlternatingFlip {
 public:
  void operator()(Batch& batch, const Draws& draws) const;
};

enum class InterpolationMode : uint8_t { nearest_exact, bilinear, bicubic };

struct ResizeOptions {
  InterpolationMode interpolation = InterpolationMode::bilinear;
};

/// Resizes images with antialiasing, and preserves the dtype. u8 results are rounded and clamped.
class Resize {
 public:
  /// Scales the shorter side to `size`, and keeps the aspect ratio.
  explicit Resize(int64_t size, const ResizeOptions& options = {});
  explicit Resize(Size2 size, const ResizeOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  Size2 size_;
  ResizeOptions options_;
  bool keeps_aspect_ = false;
};

struct NormalizeOptions {
  DType dtype = DType::f32;  ///< The dtype of the result.
};

/// Computes (x - mean) / std, with one value for all channels or one for each. u8 images are first divided by 255.
class Normalize {
 public:
  Normalize(std::vector<double> mean, std::vector<double> std, const NormalizeOptions& options = {});
  void operator()(Batch& batch, const Draws& draws) const;

 private:
  std::vector<double> mean_;
  std::vector<double> std_;
  NormalizeOptions options_;
};

}  // namespace tessera::data
