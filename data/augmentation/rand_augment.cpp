#include <algorithm>
#include <cmath>
#include <map>

#include "core/errors/fail.h"
#include "data/augment.h"
#include "data/augmentation/draw_sequence.h"
#include "data/augmentation/image_operations.h"
#include "data/augmentation/images.h"
#include "data/loading/rows.h"

namespace tessera::data {
namespace {

using detail::fail;
using detail::ImageEdit;
using detail::ImageOperation;

constexpr double max_magnitude = 10;

std::optional<ImageEdit> draw_edit(detail::DrawSequence draws, const RandAugmentOptions& options) {
  if (!draws.happens(options.p)) return std::nullopt;
  const auto operation = static_cast<ImageOperation>(draws.integer(detail::image_operation_count));
  const double level = std::clamp((options.magnitude + options.magnitude_std * draws.normal()) / max_magnitude, 0., 1.);
  return ImageEdit{operation, draws.happens(0.5) ? -level : level};
}

/// Images that are edited together, so that launches do not grow with the batch.
struct Group {
  std::vector<int64_t> rows;
  std::vector<ImageEdit> edits;
};

}  // namespace

RandAugment::RandAugment(const RandAugmentOptions& options) : options_(options) {
  if (options.num_ops < 0) fail("RandAugment: num_ops is {}; it cannot be negative", options.num_ops);
  if (std::isnan(options.magnitude) || options.magnitude < 0 || options.magnitude > max_magnitude) {
    fail("RandAugment: magnitude is {}; it must be from 0 to {}", options.magnitude, max_magnitude);
  }
  if (!std::isfinite(options.magnitude_std) || options.magnitude_std < 0) {
    fail("RandAugment: magnitude_std is {}; it must be finite and at least 0", options.magnitude_std);
  }
  detail::check_probability("RandAugment", "p", options.p);
}

void RandAugment::operator()(Batch& batch, const Draws& draws) const {
  const detail::Array source = detail::images_of("RandAugment", batch);
  if (source.dtype() != DType::u8 || source.size(1) != 3) {
    fail("RandAugment: the images are {} {}; they must be u8 with 3 channels, so put it before Normalize",
         source.dtype(), source.shape());
  }
  const Tensor images = batch[0].clone();
  for (int64_t round = 0; round < options_.num_ops; ++round) {
    std::map<ImageOperation, Group> groups;
    for (int64_t i = 0; i < images.size(0); ++i) {
      const std::optional<ImageEdit> edit = draw_edit({draws.fork(round), batch.first_sample + i}, options_);
      if (!edit) continue;
      Group& group = groups[std::min(edit->operation, ImageOperation::rotate)];
      group.rows.push_back(i);
      group.edits.push_back(*edit);
    }
    for (const auto& [operation, group] : groups) {
      const Tensor edited = edit_images(detail::gather_rows({images}, group.rows)[0], group.edits, options_.fill);
      for (int64_t i = 0; i < edited.size(0); ++i) images[group.rows[i]].copy_(edited[i]);
    }
  }
  batch.tensors[0] = images;
}

}  // namespace tessera::data
