#include <algorithm>
#include <cmath>

#include "autograd/engine/tensor_impl.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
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

/// A box of `share` of the image's area around a uniformly drawn centre, clipped to the image.
Box draw_cut(DrawSequence& draws, Size2 image, double share) {
  const auto span = [&](int64_t side) {
    const int64_t reach = static_cast<int64_t>(static_cast<double>(side) * std::sqrt(share)) / 2;
    const int64_t centre = draws.integer(side);
    return std::pair(std::max<int64_t>(centre - reach, 0), std::min(centre + reach, side));
  };
  const auto [top, bottom] = span(image.height);
  const auto [left, right] = span(image.width);
  return {.top = top, .left = left, .size = {bottom - top, right - left}};
}

/// Indexing the rows also checks that each label is in range.
Tensor one_hot(const Batch& batch, int64_t classes, DType dtype) {
  const Tensor& labels = batch[1];
  if (labels.dim() != 1 || is_floating_point(labels.dtype())) {
    fail("Mixup: the batch's second tensor is {} {}; it must hold one class for each image", labels.dtype(),
         labels.shape());
  }
  const Tensor all = arange(classes, {.device = labels.device()});
  return (all.index_select(0, labels).unsqueeze(1) == all).to(dtype);
}

}  // namespace

Mixup::Mixup(int64_t num_classes, const MixupOptions& options) : num_classes_(num_classes), options_(options) {
  if (num_classes < 1) fail("Mixup: num_classes is {}; it must be at least 1", num_classes);
  for (const double alpha : {options.mixup_alpha, options.cutmix_alpha}) {
    if (!std::isfinite(alpha) || alpha < 0) fail("Mixup: an alpha is {}; it must be finite and at least 0", alpha);
  }
  if (options.mixup_alpha + options.cutmix_alpha == 0) fail("Mixup: both alphas are 0; at least one must be positive");
  detail::check_probability("Mixup", "p", options.p);
  detail::check_probability("Mixup", "cutmix_p", options.cutmix_p);
}

void Mixup::operator()(Batch& batch, const Batch& partners, const Draws& draws) const {
  const Array own = detail::images_of("Mixup", batch);
  if (!is_floating_point(own.dtype())) fail("Mixup: the images are {}; normalise them first", own.dtype());
  if (batch.global_size % 2 != 0) {
    fail<InputError>("Mixup: a batch of {} leaves a sample with no partner; use an even batch size, and drop_last",
                     batch.global_size);
  }

  DrawSequence shared(draws, Draws::whole_batch);
  const bool mixes = shared.happens(options_.p);
  const bool cuts = options_.mixup_alpha == 0 || (options_.cutmix_alpha > 0 && shared.happens(options_.cutmix_p));
  double taken = mixes ? 1 - shared.beta(cuts ? options_.cutmix_alpha : options_.mixup_alpha) : 0;
  if (mixes && cuts) {
    const Size2 size(own.size(2), own.size(3));
    const Box box = draw_cut(shared, size, taken);
    const Array images = detail::empty_images(own, size, own.dtype());
    copy_into(images, own);
    copy_into(inside(images, box), inside(detail::images_of("Mixup", partners), box));
    batch.tensors[0] = wrap(images);
    taken = static_cast<double>(box.size.height * box.size.width) / static_cast<double>(size.height * size.width);
  } else if (mixes) {
    batch.tensors[0] = lerp(batch[0], partners[0], taken);
  }
  const DType dtype = detail::compute_type(own.dtype());
  batch.tensors[1] = lerp(one_hot(batch, num_classes_, dtype), one_hot(partners, num_classes_, dtype), taken);
}

}  // namespace tessera::data
