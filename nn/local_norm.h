#pragma once

#include "../autograd/ops/local_norm.h"
#include "module.h"

namespace tessera::nn {

struct InstanceNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = false;
  bool track_running_stats = false;  ///< Keeps running statistics, and uses them in evaluation mode.
};

/// Normalises each channel of each sample, over `Rank` spatial dimensions. The batch dimension is optional.
template <int Rank>
class InstanceNorm : public Module {
 public:
  using Options = InstanceNormOptions;
  explicit InstanceNorm(int64_t num_features, const Options& options = {});
  Tensor forward(const Tensor& x) override;

  // Each is undefined when the options leave it out.
  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;  ///< Stays 0, as in PyTorch, whose files hold it.

 protected:
  std::string extra_repr() const override;
  bool needs_full_precision() const override { return true; }

 private:
  int64_t num_features_;
  Options options_;
};

extern template class InstanceNorm<1>;
extern template class InstanceNorm<2>;
extern template class InstanceNorm<3>;
using InstanceNorm1d = InstanceNorm<1>;
using InstanceNorm2d = InstanceNorm<2>;
using InstanceNorm3d = InstanceNorm<3>;

class LocalResponseNorm : public Module {
 public:
  using Options = LocalResponseNormOptions;
  explicit LocalResponseNorm(int64_t size, const Options& options = {}) : size_(size), options_(options) {}
  Tensor forward(const Tensor& x) override { return local_response_norm(x, size_, options_); }

 private:
  int64_t size_;
  Options options_;
};

}  // namespace tessera::nn
