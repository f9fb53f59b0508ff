#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "core/dispatch/launch.h"

// A mean over labels, such as cross-entropy's, divides by the labels that count and not by the samples. Whoever splits
// a batch must weight the parts by that divisor, and finds it by observing the user's function.
namespace tessera::detail {

/// How much each label counts in a mean.
struct LabelWeights {
  /// The mean's divisor, as an f64 scalar.
  Tensor total(const Tensor& labels) const;

  int64_t ignore_index = 0;
  Tensor class_weights{};
};

/// One mean over labels in the result of a function.
struct LabelTerm {
  double factor = 0;  ///< The result is `factor * mean` plus other things.
  Tensor mean{};      ///< 0 where no label counts.
  Tensor count{};     ///< Its divisor, as an f64 scalar.
  LabelWeights weights{};
  /// The labels as a view of the batch, with the samples in dimension 0. Undefined if they were computed from it.
  Array labels{};
};

/// Returns `compute()`, a mean over `labels`. An observer hears of it, and makes a mean of nothing 0 in place of NaN.
Tensor label_mean(std::string_view op, const Tensor& labels, const LabelWeights& weights,
                  const std::function<Tensor()>& compute);

/// Call it when the host reads `value`.
void note_host_read(const Tensor& value);

/// Follows the means over labels that a function computes for a batch, through sums and products with constants.
///
/// Once the function has read something other than a loss on the host, its numbers may come from the batch, as a count
/// of labels does. They are then no longer taken for constants.
class LabelMeanObserver final : public LaunchObserver {
 public:
  static constexpr int64_t max_terms = 8;

  /// `batch` holds at least one sample, and outlives the observer.
  explicit LabelMeanObserver(const std::vector<Tensor>& batch) : batch_(batch) {}

  /// The first `max_terms` means that `result` holds, in the order of their calls.
  std::vector<LabelTerm> terms_of(const Tensor& result) const;

  void on_launch(const Launch& work) override;

 private:
  friend Tensor label_mean(std::string_view op, const Tensor& labels, const LabelWeights& weights,
                           const std::function<Tensor()>& compute);

  friend void note_host_read(const Tensor& value);

  /// The means that a scalar holds. Its size is bounded, since a loop may add up a mean for each sample.
  struct Factors {
    std::map<size_t, double> by_term;  ///< The first `max_terms`.
    int64_t count = 0;                 ///< Of all that were added.
    bool covers_batch = false;         ///< One of them is over a view of the whole batch.
  };

  Factors factors_of(const Array& value) const;
  Factors factors_after(const Launch& work) const;
  bool is_sum_over_samples(const Factors& factors) const;
  Array view_by_sample(const Array& labels) const;

  const std::vector<Tensor>& batch_;
  std::vector<LabelTerm> terms_;
  bool has_read_data_ = false;
  // By the generation of a storage.
  std::unordered_map<uint64_t, Factors> scalars_;
  std::unordered_map<uint64_t, Array> copied_from_;  ///< The part of the batch that it is a copy of.
};

}  // namespace tessera::detail
