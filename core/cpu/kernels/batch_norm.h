#pragma once

#include <optional>
#include <vector>

#include "core/ops/ops.h"

// The parts of BatchNorm, which its fused forms share so as to give the same bits. T is float or double.
namespace tessera::detail::cpu {

/// Fills the mean and rstd of an op::BatchNorm in training, and moves its running statistics.
template <class T>
void find_batch_statistics(const op::BatchNorm& args);

/// y = (x - mean) scale + shift, for each channel.
template <class T>
class Normaliser {
 public:
  /// `deviation` is rstd or, given `eps`, a variance.
  Normaliser(const Array& mean, const Array& deviation, std::optional<double> eps, const T* weight, const T* bias);

  void operator()(const T* x, T* y, int64_t pixels) const;

 private:
  const T* mean_;
  std::vector<T> scales_;
  std::vector<T> shifts_;
};

/// The kernel of op::BatchNormGrad, with `dy` in place of `args.dy`. That may be dx itself.
template <class T>
void batch_norm_grad_of(const T* dy, const op::BatchNormGrad& args);

}  // namespace tessera::detail::cpu
