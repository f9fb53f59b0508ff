#include "data/dataset.h"

#include <string_view>

#include "core/errors/fail.h"
#include "data/loading/permutation.h"
#include "data/loading/rows.h"

namespace tessera::data {
namespace {

using detail::fail;

void check_index(std::string_view op, int64_t index, int64_t size) {
  if (index < 0 || index >= size) fail("{}: index {} is outside the {} samples", op, index, size);
}

}  // namespace

const Dataset& SharedDataset::operator*() const {
  if (dataset_ == nullptr) fail("Dataset: the pointer is null");
  return *dataset_;
}

TensorDataset::TensorDataset(std::vector<Tensor> tensors, std::vector<std::string> classes)
    : tensors_(std::move(tensors)), classes_(std::move(classes)) {
  detail::common_rows("TensorDataset", tensors_);
}

int64_t TensorDataset::size() const { return tensors_.empty() ? 0 : tensors_[0].size(0); }

Sample TensorDataset::get(int64_t index) const {
  check_index("TensorDataset", index, size());
  Sample sample = tensors_;
  for (Tensor& tensor : sample) tensor = tensor[index];
  return sample;
}

GeneratedDataset::GeneratedDataset(Function generate, GeneratedDatasetOptions options)
    : generate_(std::move(generate)), options_(std::move(options)) {
  if (!generate_) fail("GeneratedDataset: the function is empty");
  if (options_.size < 0) fail("GeneratedDataset: the size is {}; leave it unset for an endless stream", options_.size);
}

Sample GeneratedDataset::get(int64_t index) const {
  check_index("GeneratedDataset", index, size());
  Generator generator(detail::fold_in(detail::data_stream(detail::DataStream::generated, index), options_.seed));
  return generate_(index, generator);
}

Subset::Subset(SharedDataset dataset, std::vector<int64_t> indices)
    : dataset_(std::move(dataset)), indices_(std::move(indices)), length_(std::ssize(indices_)) {
  const int64_t available = dataset_->size();
  for (const int64_t index : indices_) check_index("Subset", index, available);
}

Subset::Subset(SharedDataset dataset, int64_t start, int64_t length)
    : dataset_(std::move(dataset)), start_(start), length_(length) {
  if (start < 0 || length < 0 || length > dataset_->size() - start) {
    fail("Subset: {} samples from {} do not fit a dataset of {}", length, start, dataset_->size());
  }
}

Sample Subset::get(int64_t index) const {
  check_index("Subset", index, length_);
  return dataset_->get(indices_.empty() ? start_ + index : indices_[index]);
}

std::vector<Tensor> Subset::tensors() const {
  if (indices_.empty()) return detail::narrow_rows(dataset_->tensors(), start_, length_);
  return detail::gather_rows(dataset_->tensors(), indices_);
}

std::vector<Subset> random_split(const SharedDataset& dataset, const std::vector<int64_t>& lengths,
                                 Generator& generator) {
  const int64_t size = dataset->size();
  if (size == Dataset::endless) fail("random_split: the dataset is endless; take a Subset of it first");
  int64_t total = 0;
  for (const int64_t length : lengths) {
    if (length < 0 || length > size) fail("random_split: a length of {} does not fit {} samples", length, size);
    total += length;
  }
  if (total != size) fail("random_split: the lengths add up to {}, but the dataset has {} samples", total, size);

  const detail::Permutation order(size, {generator.seed(), generator.advance()});
  std::vector<Subset> parts;
  int64_t position = 0;
  for (const int64_t length : lengths) {
    std::vector<int64_t> indices(length);
    for (int64_t& index : indices) index = order[position++];
    parts.emplace_back(dataset, std::move(indices));
  }
  return parts;
}

}  // namespace tessera::data
