#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../autograd/tensor.h"
#include "../core/random.h"

namespace tessera::data {

/// Any tuple of tensors, such as an image and its label.
using Sample = std::vector<Tensor>;

/// A map-style dataset, as in PyTorch. Derive from it and implement `size` and `get`.
class Dataset {
 public:
  /// The size of an infinite dataset.
  static constexpr int64_t endless = std::numeric_limits<int64_t>::max();

  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// Returns one sample. A loader's workers call this concurrently. The loader seeds the default generator from its own
  /// seed, the epoch and `index`, so random tensors drawn here are the same with any number of workers or ranks.
  virtual Sample get(int64_t index) const = 0;
  /// Returns the class names of a classification dataset, and otherwise nothing.
  virtual std::vector<std::string> classes() const { return {}; }
  /// An in-memory dataset can return all its samples, stacked along dimension 0. A loader then gathers whole batches
  /// from these tensors instead of calling `get`.
  virtual std::vector<Tensor> tensors() const { return {}; }

 protected:
  Dataset() = default;
  Dataset(const Dataset&) = default;
  Dataset(Dataset&&) = default;
  Dataset& operator=(const Dataset&) = default;
  Dataset& operator=(Dataset&&) = default;
};

/// An argument that keeps a dataset alive. Pass a `std::shared_ptr`, or the dataset itself to have it copied or moved.
class SharedDataset {
 public:
  template <std::derived_from<Dataset> D>
  SharedDataset(D dataset) : dataset_(std::make_shared<D>(std::move(dataset))) {}
  template <std::derived_from<Dataset> D>
  SharedDataset(std::shared_ptr<D> dataset) : dataset_(std::move(dataset)) {}

  /// Throws for a null pointer.
  const Dataset& operator*() const;
  const Dataset* operator->() const { return &**this; }

 private:
  std::shared_ptr<const Dataset> dataset_;
};

/// An in-memory dataset whose sample i is row i of each tensor. Copies share the data.
class TensorDataset final : public Dataset {
 public:
  explicit TensorDataset(std::vector<Tensor> tensors, std::vector<std::string> classes = {});

  int64_t size() const override;
  Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override { return classes_; }
  std::vector<Tensor> tensors() const override { return tensors_; }

 private:
  std::vector<Tensor> tensors_;
  std::vector<std::string> classes_;
};

struct GeneratedDatasetOptions {
  int64_t size = Dataset::endless;
  uint64_t seed = 0;
  std::vector<std::string> classes{};
};

/// A dataset whose samples are generated on demand. Each index has its own generator, so a sample is the same in every
/// epoch, and a run can resume at any index without generating the earlier samples.
class GeneratedDataset final : public Dataset {
 public:
  using Function = std::function<Sample(int64_t index, Generator& generator)>;

  explicit GeneratedDataset(Function generate, GeneratedDatasetOptions options = {});

  int64_t size() const override { return options_.size; }
  Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override { return options_.classes; }

 private:
  Function generate_;
  GeneratedDatasetOptions options_;
};

/// Selected samples of another dataset, in the given order.
class Subset final : public Dataset {
 public:
  Subset(SharedDataset dataset, std::vector<int64_t> indices);
  /// Selects samples [start, start + length).
  Subset(SharedDataset dataset, int64_t start, int64_t length);

  int64_t size() const override { return length_; }
  Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override { return dataset_->classes(); }
  /// Returns views for a range, and copies for a list of indices.
  std::vector<Tensor> tensors() const override;
  /// Returns the samples' indices in the other dataset, or nothing for a range.
  const std::vector<int64_t>& indices() const { return indices_; }

 private:
  SharedDataset dataset_;
  std::vector<int64_t> indices_;
  int64_t start_ = 0;
  int64_t length_ = 0;
};

/// Splits a dataset randomly into subsets. The lengths must add up to its size.
std::vector<Subset> random_split(const SharedDataset& dataset, const std::vector<int64_t>& lengths,
                                 Generator& generator = default_generator());

/// The training and test splits of a bundled image dataset. A sample is a u8 image [3, 32, 32] and an i64 label.
struct Splits {
  TensorDataset train;
  TensorDataset test;
};

}  // namespace tessera::data
