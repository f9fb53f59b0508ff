#pragma once

#include <vector>

#include "autograd/engine/label_mean.h"
#include "distributed/parallel/parallel_state.h"

// The parts of a batch are weighted by their samples. These weight the means over labels in them by their labels.
namespace tessera::detail {

/// For one training pass over a rank's micro-batches, on the last stage.
///
/// Backward starts before the later micro-batches have run, so each term's divisor for the global batch is settled at
/// the first. Labels that are a view or a copy of the batch are counted ahead. Others are taken to be distributed
/// evenly, and the device reports an error if they turn out not to be.
class LabelWeighting {
 public:
  /// `parts` are consecutive views of this data rank's share. They and the gradient `peers` outlive the object.
  LabelWeighting(const dist::ProcessGroup& peers, double data_ranks, const std::vector<data::Batch>& parts,
                 Device device)
      : peers_(peers), data_ranks_(data_ranks), parts_(parts), device_(device) {}

  /// `loss` is a micro-batch's, times its part of the samples and the number of data ranks. A collective for the first.
  Tensor corrected(Tensor loss, const std::vector<LabelTerm>& terms, int micro_batch);
  /// Returns the value of `loss`. The check is a part of it, so that a graph does not drop it as unused.
  Tensor checked(Tensor loss) const;

 private:
  /// A term of the first micro-batch.
  struct Divisor {
    Tensor labels;    ///< In the global batch.
    Tensor samples;   ///< On the peers whose loss has this term. Each context rank counts a sample again.
    Tensor expected;  ///< This rank's labels; undefined where there is nothing to check.
    Tensor seen;
  };

  void settle_divisors(const std::vector<LabelTerm>& terms);

  const dist::ProcessGroup& peers_;
  double data_ranks_;
  const std::vector<data::Batch>& parts_;
  Device device_;
  std::vector<Divisor> divisors_;
};

/// The totals behind the means of several functions. They add up over micro-batches, ranks and batches.
struct MeanTotals {
  MeanTotals(int64_t functions, Device device);

  /// Adds a mean over `samples`, which holds `terms`.
  void add(int64_t function, const Tensor& mean, int64_t samples, const std::vector<LabelTerm>& terms) const;
  /// Adds a mean over as many terms as `weight` says.
  void add(int64_t function, const Tensor& mean, const Tensor& weight) const;

  // f64 [functions]
  Tensor weights() const;
  /// NaN where nothing was counted.
  Tensor means() const;

  /// f64 [functions, 1 + max_terms, 3]: a total, its divisor and its samples, for what is averaged over samples and
  /// then for each term.
  Tensor sums;
};

/// `Parallel::evaluate` before its division, for the global batch and on every rank.
MeanTotals evaluation_totals(ParallelState& state, const data::Batch& batch,
                             const std::vector<dist::LossFunction>& functions, const dist::PassOptions& options);

}  // namespace tessera::detail
