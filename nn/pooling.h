#pragma once

#include "../autograd/ops/pooling.h"
#include "module.h"

// Pooling of signals and volumes. convolution.h has the 2-D layers.
namespace tessera::nn {

class MaxPool1d : public Module {
 public:
  using Options = MaxPoolNdOptions<int64_t>;
  explicit MaxPool1d(int64_t kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return max_pool1d(x, kernel_size_, options_); }

 private:
  int64_t kernel_size_;
  Options options_;
};

class MaxPool3d : public Module {
 public:
  using Options = MaxPoolNdOptions<Size3>;
  explicit MaxPool3d(Size3 kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return max_pool3d(x, kernel_size_, options_); }

 private:
  Size3 kernel_size_;
  Options options_;
};

class AvgPool1d : public Module {
 public:
  using Options = AvgPool1dOptions;
  explicit AvgPool1d(int64_t kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return avg_pool1d(x, kernel_size_, options_); }

 private:
  int64_t kernel_size_;
  Options options_;
};

class AvgPool3d : public Module {
 public:
  using Options = AvgPool3dOptions;
  explicit AvgPool3d(Size3 kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return avg_pool3d(x, kernel_size_, options_); }

 private:
  Size3 kernel_size_;
  Options options_;
};

class AdaptiveMaxPool1d : public Module {
 public:
  explicit AdaptiveMaxPool1d(int64_t output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) override { return adaptive_max_pool1d(x, output_size_); }

 private:
  int64_t output_size_;
};

class AdaptiveMaxPool3d : public Module {
 public:
  explicit AdaptiveMaxPool3d(Size3 output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) override { return adaptive_max_pool3d(x, output_size_); }

 private:
  Size3 output_size_;
};

class AdaptiveAvgPool1d : public Module {
 public:
  explicit AdaptiveAvgPool1d(int64_t output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) override { return adaptive_avg_pool1d(x, output_size_); }

 private:
  int64_t output_size_;
};

class AdaptiveAvgPool3d : public Module {
 public:
  explicit AdaptiveAvgPool3d(Size3 output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) override { return adaptive_avg_pool3d(x, output_size_); }

 private:
  Size3 output_size_;
};

}  // namespace tessera::nn
