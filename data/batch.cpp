#include "data/batch.h"

#include <algorithm>

#include "core/errors/fail.h"
#include "data/loading/rows.h"

namespace tessera::data {

using detail::fail;

int64_t Batch::size() const { return tensors.empty() ? 0 : detail::common_rows("Batch", tensors); }

const Tensor& Batch::operator[](int64_t index) const {
  if (index < 0 || index >= std::ssize(tensors)) {
    fail("Batch: there is no tensor {}; the batch has {} tensors", index, tensors.size());
  }
  return tensors[index];
}

Batch Batch::narrow(int64_t start, int64_t length) const {
  if (start < 0 || length < 0 || length > size() - start) {
    fail("Batch::narrow: {} samples from {} do not fit a batch of {}", length, start, size());
  }
  Batch part = *this;
  part.tensors = detail::narrow_rows(tensors, start, length);
  part.first_sample += start;
  if (std::ssize(indices) == size()) part.indices.assign(indices.begin() + start, indices.begin() + start + length);
  return part;
}

std::vector<Batch> Batch::split(int64_t split_size) const {
  if (split_size < 1) fail("Batch::split: the micro-batch size is {}; it must be at least 1", split_size);
  const int64_t count = size();
  std::vector<Batch> parts;
  for (int64_t start = 0; start < count; start += split_size) {
    parts.push_back(narrow(start, std::min(split_size, count - start)));
  }
  return parts;
}

Batch Batch::to(Device device) const {
  Batch moved = *this;
  moved.tensors = detail::moved_to(tensors, device);
  return moved;
}

}  // namespace tessera::data
