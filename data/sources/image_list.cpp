#include "data/sources/image_list.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "core/errors/fail.h"
#include "data/image_file.h"

namespace tessera::detail {

ImageListDataset::ImageListDataset(ImageList list, Size2 size, int64_t cache_bytes)
    : list_(std::move(list)),
      size_(size),
      cache_(std::clamp<int64_t>(cache_bytes / (3 * size.height * size.width), 0, std::ssize(list_.files))) {}

const LabelledFile& ImageListDataset::file(int64_t index) const {
  if (index < 0 || index >= size()) fail("ImageFolder: index {} is outside its {} images", index, size());
  return list_.files[index];
}

data::Sample ImageListDataset::get(int64_t index) const {
  const LabelledFile& source = file(index);
  const Tensor label = full({}, source.label, {.dtype = DType::i64});
  const bool is_kept = index < std::ssize(cache_);
  if (const std::lock_guard lock(mutex_); is_kept && !cache_[index].empty()) {
    return {from_vector(cache_[index], {3, size_.height, size_.width}), label};
  }
  const Tensor image = data::read_image(source.path, {.size = size_});
  if (const std::lock_guard lock(mutex_); is_kept) cache_[index] = image.to_vector<uint8_t>();
  return {image, label};
}

}  // namespace tessera::detail
