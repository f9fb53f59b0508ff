#pragma once

#include <optional>
#include <vector>

#include "core/ops/ops.h"
#include "core/portable/element_types.h"

// The parts of BatchNorm, which its fused forms share so as to give the same bits. S is the images' element type.
namespace tessera::detail::cpu {

/// Fills the mean and rstd of an op::BatchNorm in training, and moves its running statistics.
template <class S>
void find_batch_statistics(const op::BatchNorm& args);

/// y = (x - mean) scale + shift, for each channel.
template <class S>
class Normaliser {
 public:
  using T = Wide<S>;

  /// `deviation` is rstd or, given `eps`, a variance.
  Normaliser(const Array& mean, const Array& deviation, std::optional<double> eps, const T* weight, const T* bias);

  void operator()(const S* x, S* y, int64_t pixels) const;
  /// Gives the same values, widened again.
  void to_wide(const S* x, T* y, int64_t pixels) const;

 private:
  template <class Out>
  void apply(const S* x, Out* y, int64_t pixels) const;

  const T* mean_;
  std::vector<T> scales_;
  std::vector<T> shifts_;
};

/// The kernel of op::BatchNormGrad, with `dy` in place of `args.dy`. That may be dx itself.
template <class S>
void batch_norm_grad_of(const S* dy, const op::BatchNormGrad& args);

}  // namespace tessera::detail::cpu
