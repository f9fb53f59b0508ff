#pragma once

#include "module.h"

namespace tessera::nn {

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;
  bool track_running_stats = true;
};

/// Normalises each channel of [N, C, ...], whatever the number of dimensions.
class BatchNorm : public Module {
 public:
  using Options = BatchNormOptions;
  explicit BatchNorm(int64_t num_features, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  // Each is undefined when the options leave it out.
  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 protected:
  std::string extra_repr() const override;
  bool needs_full_precision() const override { return true; }

 private:
  int64_t num_features_;
  Options options_;
};

using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;

struct LayerNormOptions {
  double eps = 1e-5;
  bool elementwise_affine = true;
  bool bias = true;
};

class LayerNorm : public Module {
 public:
  using Options = LayerNormOptions;
  explicit LayerNorm(const Shape& normalized_shape, const Options& options = {});
  explicit LayerNorm(int64_t width, const Options& options = {}) : LayerNorm(Shape{width}, options) {}
  Tensor forward(const Tensor& x) override;

  // Each is undefined when the options leave it out.
  Tensor& weight;
  Tensor& bias;

 protected:
  std::string extra_repr() const override;
  bool needs_full_precision() const override { return true; }

 private:
  Shape normalized_shape_;
  double eps_;
};

}  // namespace tessera::nn
