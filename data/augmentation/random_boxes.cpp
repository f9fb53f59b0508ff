// The transforms that pick a box of random area and shape.

#include <algorithm>
#include <cmath>

#include "autograd/engine/tensor_impl.h"
#include "autograd/ops/creation.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "data/augment.h"
#include "data/augmentation/draw_sequence.h"
#include "data/augmentation/images.h"

namespace tessera::data {
namespace {

using detail::Array;
using detail::Box;
using detail::DrawSequence;
using detail::fail;

constexpr int attempts = 10;
constexpr double max_ratio = 1e6;

void check_bounds(std::string_view op, const Bounds& scale, const Bounds& ratio) {
  const auto check = [&](std::string_view name, const Bounds& bounds, double most) {
    if (bounds[0] > 0 && bounds[0] <= bounds[1] && bounds[1] <= most) return;
    fail("{}: {} is from {} to {}; the two must be in order, above 0 and at most {}", op, name, bounds[0], bounds[1],
         most);
  };
  check("scale", scale, 1);
  check("ratio", ratio, max_ratio);
}

/// Uniform in area and in the logarithm of its ratio. Unset if no attempt leaves `margin` pixels to spare.
std::optional<Box> draw_box(DrawSequence& draws, Size2 image, const Bounds& scale, const Bounds& ratio, int margin) {
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const double area = static_cast<double>(image.height * image.width) * draws.uniform(scale[0], scale[1]);
    const double aspect = std::exp(draws.uniform(std::log(ratio[0]), std::log(ratio[1])));
    const Size2 size(std::llrint(std::sqrt(area / aspect)), std::llrint(std::sqrt(area * aspect)));
    const Size2 slack(image.height - size.height, image.width - size.width);
    if (std::min(size.height, size.width) < 1 || std::min(slack.height, slack.width) < margin) continue;
    return Box{.top = draws.integer(slack.height + 1), .left = draws.integer(slack.width + 1), .size = size};
  }
  return std::nullopt;
}

/// The largest box that has an allowed aspect ratio.
Box central_box(Size2 image, const Bounds& ratio) {
  const auto fit = [](double side, int64_t most) { return std::clamp<int64_t>(std::llrint(side), 1, most); };
  const Size2 size(fit(static_cast<double>(image.width) / ratio[0], image.height),
                   fit(static_cast<double>(image.height) * ratio[1], image.width));
  return {.top = (image.height - size.height) / 2, .left = (image.width - size.width) / 2, .size = size};
}

}  // namespace

RandomResizedCrop::RandomResizedCrop(Size2 size, const RandomResizedCropOptions& options)
    : size_(size), options_(options) {
  detail::check_sides("RandomResizedCrop", "size", size, 1);
  check_bounds("RandomResizedCrop", options.scale, options.ratio);
}

void RandomResizedCrop::operator()(Batch& batch, const Draws& draws) const {
  const Array images = detail::images_of("RandomResizedCrop", batch);
  const Size2 from(images.size(2), images.size(3));
  std::vector<Box> boxes;
  for (int64_t i = 0; i < images.size(0); ++i) {
    DrawSequence own(draws, batch.first_sample + i);
    boxes.push_back(draw_box(own, from, options_.scale, options_.ratio, 0).value_or(central_box(from, options_.ratio)));
  }
  batch.tensors[0] = wrap(detail::resized("RandomResizedCrop", images, size_, options_.interpolation, boxes));
}

RandomErasing::RandomErasing(const RandomErasingOptions& options) : options_(options) {
  detail::check_probability("RandomErasing", "p", options.p);
  check_bounds("RandomErasing", options.scale, options.ratio);
}

void RandomErasing::operator()(Batch& batch, const Draws& draws) const {
  const Array source = detail::images_of("RandomErasing", batch);
  if (!options_.value && !is_floating_point(source.dtype())) {
    fail("RandomErasing: noise needs floating images, and these are {}; normalise first", source.dtype());
  }
  const Size2 size(source.size(2), source.size(3));
  const Array images = detail::empty_images(source, size, source.dtype());
  copy_into(images, source);
  for (int64_t i = 0; i < images.size(0); ++i) {
    DrawSequence own(draws, batch.first_sample + i);
    const auto box = own.happens(options_.p) ? draw_box(own, size, options_.scale, options_.ratio, 1) : std::nullopt;
    if (!box) continue;
    const Tensor erased = wrap(inside(images.narrow(0, i, 1), *box));
    if (options_.value) {
      erased.fill_(*options_.value);
    } else {
      Generator noise = draws.generator(batch.first_sample + i);
      erased.copy_(randn(erased.shape(), erased.options(), noise));
    }
  }
  batch.tensors[0] = wrap(images);
}

}  // namespace tessera::data
