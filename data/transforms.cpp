#include "data/transforms.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"
#include "data/augmentation/images.h"
#include "data/loading/random_streams.h"

namespace tessera::data {
namespace {

using detail::Array;
using detail::check_sides;
using detail::fail;
using detail::Fn;
using detail::images_of;

/// A copy of host values on a device. Uploading does not wait.
template <class T>
Array upload(const std::vector<T>& values, const Shape& shape, Device device) {
  const Array host = Array::borrow(values.data(), shape, detail::dtype_of<T>());
  return device.is_cpu() ? clone(host) : to_device(host, device);
}

/// The part of each image that a crop keeps, and whether it is mirrored.
class Windows {
 public:
  /// Whole images.
  Windows(std::string_view op, Batch& batch)
      : batch_(batch),
        images_(images_of(op, batch)),
        size_(images_.size(2), images_.size(3)),
        rows_(images_.size(0) * fields) {}

  void crop_centre(Size2 size) {
    // This follows torchvision, which rounds half a margin to even, and puts the odd pixel of padding last.
    const auto offset = [](int64_t margin) { return margin < 0 ? margin / 2 : std::llrint(margin / 2.0); };
    const Size2 corner(offset(size_.height - size.height), offset(size_.width - size.width));
    for (int64_t i = 0; i < images_.size(0); ++i) place(i, corner.height, corner.width);
    size_ = size;
  }

  void crop_randomly(const RandomCrop& crop, const Draws& draws) {
    const Size2 padding = crop.options().padding;
    const Size2 slack(size_.height + 2 * padding.height - crop.size().height,
                      size_.width + 2 * padding.width - crop.size().width);
    if (slack.height < 0 || slack.width < 0) {
      fail("RandomCrop: {} does not fit images of {} with padding {}; pad more, or crop less", crop.size(), size_,
           padding);
    }
    outside_ = {.reflect = crop.options().padding_mode == PaddingMode::reflect, .fill = crop.options().fill};
    if (outside_.reflect && (padding.height >= size_.height || padding.width >= size_.width)) {
      fail("RandomCrop: cannot reflect {} of images of {}; the padding must be less than the image", padding, size_);
    }
    if (images_.dtype() == DType::u8 && outside_.fill != std::clamp(outside_.fill, 0.0, 255.0)) {
      fail("RandomCrop: the fill is {}, but u8 images hold 0 to 255; change it, or normalise first", outside_.fill);
    }
    for (int64_t i = 0; i < images_.size(0); ++i) {
      place(i, draws.integer(slack.height + 1, batch_.first_sample + i, 0) - padding.height,
            draws.integer(slack.width + 1, batch_.first_sample + i, 1) - padding.width);
    }
    size_ = crop.size();
  }

  void flip_randomly(const RandomHorizontalFlip& flip, const Draws& draws) {
    for (int64_t i = 0; i < images_.size(0); ++i) {
      rows_[i * fields + 2] = draws.uniform(batch_.first_sample + i) < flip.p() ? 1 : 0;
    }
  }

  void flip_alternately() {
    if (std::ssize(batch_.indices) != images_.size(0)) {
      fail("AlternatingFlip: the batch has {} indices for {} images; use it in a loader", batch_.indices.size(),
           images_.size(0));
    }
    for (int64_t i = 0; i < images_.size(0); ++i) {
      rows_[i * fields + 2] = (detail::random_bits({}, batch_.indices[i]) + batch_.epoch) % 2;
    }
  }

  /// Replaces the batch's images.
  void cut() const {
    const Array out = empty_images(images_, size_, images_.dtype());
    if (out.numel() > 0) {
      detail::launch(detail::op::Crop{.reflect = outside_.reflect,
                                      .fill = outside_.fill,
                                      .x = images_,
                                      .windows = upload(rows_, {out.size(0), fields}, out.device()),
                                      .y = out});
    }
    batch_.tensors[0] = wrap(out);
  }

 private:
  static constexpr int64_t fields = 3;  ///< top, left, flip

  void place(int64_t image, int64_t top, int64_t left) {
    rows_[image * fields] = top;
    rows_[image * fields + 1] = left;
  }

  Batch& batch_;
  Array images_;
  Size2 size_;
  std::vector<int64_t> rows_;
  detail::op::Crop outside_;
};

/// A constant where the channels agree, which saves an upload.
detail::Operand per_channel(const std::vector<double>& values, Device device) {
  if (std::equal(values.begin() + 1, values.end(), values.begin())) return values[0];
  return upload(values, {std::ssize(values), 1, 1}, device);
}

}  // namespace

Compose::Compose(std::vector<Transform> transforms) : transforms_(std::move(transforms)) {
  for (size_t i = 0; i < transforms_.size(); ++i) {
    if (!transforms_[i]) fail("Compose: transform {} is an empty function", i);
  }
}

void Compose::operator()(Batch& batch, const Draws& draws) const {
  const int64_t count = std::ssize(transforms_);
  for (int64_t i = 0; i < count; ++i) {
    const auto* crop = transforms_[i].target<RandomCrop>();
    const auto* flip = i + 1 < count ? transforms_[i + 1].target<RandomHorizontalFlip>() : nullptr;
    const bool alternates = i + 1 < count && transforms_[i + 1].target<AlternatingFlip>() != nullptr;
    if (crop == nullptr || (flip == nullptr && !alternates)) {
      transforms_[i](batch, draws.fork(i));
      continue;
    }
    Windows windows("RandomCrop", batch);
    windows.crop_randomly(*crop, draws.fork(i));
    ++i;
    if (alternates) {
      windows.flip_alternately();
    } else {
      windows.flip_randomly(*flip, draws.fork(i));
    }
    windows.cut();
  }
}

RandomCrop::RandomCrop(Size2 size, const RandomCropOptions& options) : size_(size), options_(options) {
  check_sides("RandomCrop", "size", size, 1);
  check_sides("RandomCrop", "padding", options.padding, 0);
}

void RandomCrop::operator()(Batch& batch, const Draws& draws) const {
  Windows windows("RandomCrop", batch);
  windows.crop_randomly(*this, draws);
  windows.cut();
}

CenterCrop::CenterCrop(Size2 size) : size_(size) { check_sides("CenterCrop", "size", size, 1); }

void CenterCrop::operator()(Batch& batch, const Draws& /*draws*/) const {
  Windows windows("CenterCrop", batch);
  windows.crop_centre(size_);
  windows.cut();
}

RandomHorizontalFlip::RandomHorizontalFlip(double p) : p_(p) {
  detail::check_probability("RandomHorizontalFlip", "p", p);
}

void RandomHorizontalFlip::operator()(Batch& batch, const Draws& draws) const {
  Windows windows("RandomHorizontalFlip", batch);
  windows.flip_randomly(*this, draws);
  windows.cut();
}

void AlternatingFlip::operator()(Batch& batch, const Draws& /*draws*/) const {
  Windows windows("AlternatingFlip", batch);
  windows.flip_alternately();
  windows.cut();
}

Resize::Resize(int64_t size, const ResizeOptions& options) : Resize(Size2(size), options) { keeps_aspect_ = true; }

Resize::Resize(Size2 size, const ResizeOptions& options) : size_(size), options_(options) {
  check_sides("Resize", "size", size, 1);
}

void Resize::operator()(Batch& batch, const Draws& /*draws*/) const {
  const Array images = images_of("Resize", batch);
  const Size2 from(images.size(2), images.size(3));
  const int64_t shorter = std::min(from.height, from.width);
  const Size2 to =
      keeps_aspect_ ? Size2(from.height * size_.height / shorter, from.width * size_.width / shorter) : size_;
  if (to != from) batch.tensors[0] = wrap(detail::resized("Resize", images, to, options_.interpolation));
}

Normalize::Normalize(std::vector<double> mean, std::vector<double> std, const NormalizeOptions& options)
    : mean_(std::move(mean)), std_(std::move(std)), options_(options) {
  if (mean_.empty() || std_.empty()) fail("Normalize: mean and std need one value, or one for each channel");
  for (const double value : mean_) {
    if (!std::isfinite(value)) fail("Normalize: a mean is {}; it must be finite", value);
  }
  for (const double value : std_) {
    if (!std::isfinite(value) || value <= 0) fail("Normalize: a std is {}; it must be positive and finite", value);
  }
  if (!is_floating_point(options.dtype)) fail("Normalize: the dtype is {}; it must be floating", options.dtype);
}

void Normalize::operator()(Batch& batch, const Draws& /*draws*/) const {
  const Array images = images_of("Normalize", batch);
  const auto channels = static_cast<size_t>(images.size(1));
  if ((mean_.size() != 1 && mean_.size() != channels) || (std_.size() != 1 && std_.size() != channels)) {
    fail("Normalize: {} means and {} stds do not fit images {}; give 1 or {} of each", mean_.size(), std_.size(),
         images.shape(), channels);
  }
  const double range = images.dtype() == DType::u8 ? 255 : 1;
  std::vector<double> scale(channels);
  std::vector<double> shift(channels);
  for (size_t channel = 0; channel < channels; ++channel) {
    const double deviation = std_[channel % std_.size()];
    scale[channel] = 1 / (range * deviation);
    shift[channel] = -mean_[channel % mean_.size()] / deviation;
  }
  const Device device = images.device();
  const Array out = Array::empty_like(images, options_.dtype);
  map_into(out, Fn::add_product, {per_channel(shift, device), images, per_channel(scale, device)}, options_.dtype);
  batch.tensors[0] = wrap(out);
}

}  // namespace tessera::data
