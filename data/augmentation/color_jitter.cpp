#include <algorithm>

#include "autograd/ops.h"
#include "core/errors/require.h"
#include "data/augment.h"
#include "data/augmentation/images.h"

namespace tessera::data {

ColorJitter::ColorJitter(const ColorJitterOptions& options) : options_(options) {
  detail::require_non_negative("ColorJitter", "brightness", options.brightness);
  detail::require_non_negative("ColorJitter", "contrast", options.contrast);
  detail::require_non_negative("ColorJitter", "saturation", options.saturation);
}

void ColorJitter::operator()(Batch& batch, const Draws& draws) const {
  const DType dtype = detail::images_of("ColorJitter", batch).dtype();
  if (batch[0].size(1) != 3 || (dtype != DType::u8 && !is_floating_point(dtype))) {
    detail::fail("ColorJitter: the images are {} {}; they must be u8 or floating RGB", dtype, batch[0].shape());
  }
  Tensor images = batch[0].to(dtype == DType::f64 ? DType::f64 : DType::f32);
  const auto grey = [&] {
    return images.narrow(1, 0, 1) * 0.2989 + images.narrow(1, 1, 1) * 0.587 + images.narrow(1, 2, 1) * 0.114;
  };
  const auto move_from = [&](const Tensor& origin, double spread, int64_t draw) {
    const double least = std::max(0.0, 1 - spread);
    std::vector<double> factors(batch.size());
    for (int64_t i = 0; i < batch.size(); ++i) {
      factors[i] = least + (1 + spread - least) * draws.uniform(batch.first_sample + i, draw);
    }
    images = (images - origin).mul_(from_vector(factors, {batch.size(), 1, 1, 1}, images.options())).add_(origin);
    images.clamp_(0, dtype == DType::u8 ? 255 : 1);
  };
  if (options_.brightness > 0) move_from(zeros({}, images.options()), options_.brightness, 0);
  if (options_.contrast > 0) move_from(grey().mean({2, 3}, true), options_.contrast, 1);
  if (options_.saturation > 0) move_from(grey(), options_.saturation, 2);
  batch.tensors[0] = (dtype == DType::u8 ? round(images) : images).to(dtype);
}

}  // namespace tessera::data
