#pragma once

#include "../autograd/ops/convolution.h"
#include "../autograd/ops/interpolate.h"
#include "../autograd/ops/join.h"
#include "module.h"

namespace tessera::nn {

struct Conv2dOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  PadMode padding_mode = PadMode::constant;  ///< The default pads with zeros.
  bool same_padding = false;                 ///< PyTorch's padding="same". It needs a stride of 1.
};

class Conv2d : public Module {
 public:
  using Options = Conv2dOptions;
  Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel_size, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  Tensor& weight;  ///< [out, in / groups, KH, KW]
  Tensor& bias;    ///< [out], or undefined

 protected:
  std::string extra_repr() const override;

 private:
  Options options_;
};

struct ConvTranspose2dOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  Size2 dilation = 1;
};

class ConvTranspose2d : public Module {
 public:
  using Options = ConvTranspose2dOptions;
  ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2 kernel_size, const Options& options = {});
  Tensor forward(const Tensor& x) override;

  Tensor& weight;  ///< [in, out / groups, KH, KW]
  Tensor& bias;    ///< [out], or undefined

 protected:
  std::string extra_repr() const override;

 private:
  Options options_;
};

class Upsample : public Module {
 public:
  using Options = InterpolateOptions;
  explicit Upsample(const Options& options) : options_(options) {}
  Tensor forward(const Tensor& x) override { return interpolate(x, options_); }

 private:
  Options options_;
};

class MaxPool2d : public Module {
 public:
  using Options = MaxPoolOptions;
  explicit MaxPool2d(Size2 kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return max_pool2d(x, kernel_size_, options_); }

 protected:
  std::string extra_repr() const override { return to_string(kernel_size_); }

 private:
  Size2 kernel_size_;
  Options options_;
};

class AvgPool2d : public Module {
 public:
  using Options = AvgPoolOptions;
  explicit AvgPool2d(Size2 kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return avg_pool2d(x, kernel_size_, options_); }

 protected:
  std::string extra_repr() const override { return to_string(kernel_size_); }

 private:
  Size2 kernel_size_;
  Options options_;
};

class AdaptiveMaxPool2d : public Module {
 public:
  explicit AdaptiveMaxPool2d(Size2 output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) override { return adaptive_max_pool2d(x, output_size_); }

 protected:
  std::string extra_repr() const override { return to_string(output_size_); }

 private:
  Size2 output_size_;
};

class AdaptiveAvgPool2d : public Module {
 public:
  explicit AdaptiveAvgPool2d(Size2 output_size) : output_size_(output_size) {}
  Tensor forward(const Tensor& x) override { return adaptive_avg_pool2d(x, output_size_); }

 protected:
  std::string extra_repr() const override { return to_string(output_size_); }

 private:
  Size2 output_size_;
};

}  // namespace tessera::nn
