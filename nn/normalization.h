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
using BatchNorm3d = BatchNorm;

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

struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;
};

class GroupNorm : public Module {
 public:
  using Options = GroupNormOptions;
  GroupNorm(int64_t num_groups, int64_t num_channels, const Options& options = {});
  Tensor forward(const Tensor& x) override;

  // Undefined unless `affine`.
  Tensor& weight;
  Tensor& bias;

 protected:
  std::string extra_repr() const override;
  bool needs_full_precision() const override { return true; }

 private:
  int64_t num_groups_;
  double eps_;
};

struct RMSNormOptions {
  std::optional<double> eps{};  ///< The default is that of `rms_norm`.
  bool elementwise_affine = true;
};

class RMSNorm : public Module {
 public:
  using Options = RMSNormOptions;
  explicit RMSNorm(const Shape& normalized_shape, const Options& options = {});
  explicit RMSNorm(int64_t width, const Options& options = {}) : RMSNorm(Shape{width}, options) {}
  Tensor forward(const Tensor& x) override;

  Tensor& weight;  ///< Undefined unless `elementwise_affine`.

 protected:
  std::string extra_repr() const override { return to_string(normalized_shape_); }
  bool needs_full_precision() const override { return true; }

 private:
  Shape normalized_shape_;
  std::optional<double> eps_;
};

}  // namespace tessera::nn
