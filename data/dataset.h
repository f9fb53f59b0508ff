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

/// Samples by position. Implement `size` and `get`.
class Dataset {
 public:
  /// The size of a stream that never ends.
  static constexpr int64_t endless = std::numeric_limits<int64_t>::max();

  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// A loader's workers call this concurrently. Under a loader, the default generator is seeded by the loader's seed,
  /// the epoch and `index`, so random tensors made here repeat with any number of workers or ranks.
  virtual Sample get(int64_t index) const = 0;
  /// The names of a classification set's labels; otherwise empty.
  virtual std::vector<std::string> classes() const { return {}; }
  /// For a set held in memory: all samples, stacked along dimension 0. A loader then gathers whole batches from these
  /// instead of calling `get`.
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

/// Sample i is row i of each tensor. Copies share the data.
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

/// A stream of samples made on demand. Each position has a generator of its own, so a sample is the same in every
/// epoch, and a stream resumes anywhere without replaying what came before.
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

/// Chosen samples of another dataset, in the given order.
class Subset final : public Dataset {
 public:
  Subset(SharedDataset dataset, std::vector<int64_t> indices);
  /// Samples [start, start + length).
  Subset(SharedDataset dataset, int64_t start, int64_t length);

  int64_t size() const override { return length_; }
  Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override { return dataset_->classes(); }
  /// Views for a range, and copies for a list of indices.
  std::vector<Tensor> tensors() const override;
  /// The samples' places in the other dataset. Empty for a range.
  const std::vector<int64_t>& indices() const { return indices_; }

 private:
  SharedDataset dataset_;
  std::vector<int64_t> indices_;
  int64_t start_ = 0;
  int64_t length_ = 0;
};

/// Shuffles a dataset and cuts it into parts whose lengths add up to its size.
std::vector<Subset> random_split(const SharedDataset& dataset, const std::vector<int64_t>& lengths,
                                 Generator& generator = default_generator());

/// The two parts of a bundled image set. A sample is a u8 image [3, 32, 32] and an i64 label.
struct Splits {
  TensorDataset train;
  TensorDataset test;
};

}  // namespace tessera::data
