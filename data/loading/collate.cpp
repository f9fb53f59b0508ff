#include "data/loading/collate.h"

#include <numeric>

#include "autograd/ops/join.h"
#include "core/errors/fail.h"
#include "data/loader.h"

namespace tessera {

std::vector<Tensor> detail::stack_samples(const std::vector<data::Sample>& samples,
                                          const std::vector<int64_t>& indices) {
  if (samples.empty()) fail("default_collate: there are no samples");
  const data::Sample& first = samples[0];
  if (first.empty()) fail("default_collate: sample {} has no tensors", indices[0]);

  std::vector<std::vector<Tensor>> columns(first.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    if (samples[i].size() != first.size()) {
      fail("default_collate: sample {} has {} tensors and sample {} has {}; all must have the same number", indices[0],
           first.size(), indices[i], samples[i].size());
    }
    for (size_t column = 0; column < first.size(); ++column) {
      const Tensor& model = first[column];
      const Tensor& tensor = samples[i][column];
      if (!tensor.defined()) fail("default_collate: tensor {} of sample {} is undefined", column, indices[i]);
      if (tensor.shape() != model.shape() || tensor.dtype() != model.dtype()) {
        fail(
            "default_collate: tensor {} is {} {} in sample {} and {} {} in sample {}; make them match, or set "
            "collate_fn",
            column, model.dtype(), model.shape(), indices[0], tensor.dtype(), tensor.shape(), indices[i]);
      }
      columns[column].push_back(tensor);
    }
  }

  std::vector<Tensor> stacked;
  stacked.reserve(columns.size());
  for (const std::vector<Tensor>& column : columns) stacked.push_back(stack(column));
  return stacked;
}

std::vector<Tensor> data::default_collate(const std::vector<Sample>& samples) {
  std::vector<int64_t> indices(samples.size());
  std::iota(indices.begin(), indices.end(), 0);
  return detail::stack_samples(samples, indices);
}

}  // namespace tessera
