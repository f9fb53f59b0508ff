#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "data/dataset.h"

namespace tessera::detail {

/// One split of a bundled image set, while it is being filled on the host.
class LabelledImages {
 public:
  static constexpr int64_t channels = 3;
  static constexpr int64_t side = 32;
  static constexpr int64_t image_bytes = channels * side * side;

  explicit LabelledImages(int64_t count = 0)
      : images_(Array::empty({count, channels, side, side}, DType::u8, Device::cpu())),
        labels_(Array::empty({count}, DType::i64, Device::cpu())) {}

  int64_t size() const { return labels_.numel(); }
  uint8_t* image(int64_t index) const { return images_.data<uint8_t>() + index * image_bytes; }
  int64_t& label(int64_t index) const { return labels_.data<int64_t>()[index]; }

  data::TensorDataset dataset(std::vector<std::string> classes) const {
    return data::TensorDataset({wrap(images_), wrap(labels_)}, std::move(classes));
  }

 private:
  Array images_;
  Array labels_;
};

}  // namespace tessera::detail
