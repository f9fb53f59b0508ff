#pragma once

#include "../autograd/ops/convolution_nd.h"
#include "../autograd/ops/join.h"
#include "module.h"

// Convolutions of signals and volumes. Their options are those of Conv2d and ConvTranspose2d.
namespace tessera::nn {

template <class Size>
struct ConvLayerOptions {
  Size stride = 1;
  Size padding = 0;
  Size dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  PadMode padding_mode = PadMode::constant;  ///< The default pads with zeros.
  bool same_padding = false;                 ///< PyTorch's padding="same". It needs a stride of 1.
};

template <class Size>
struct ConvTransposeLayerOptions {
  Size stride = 1;
  Size padding = 0;
  Size output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  Size dilation = 1;
};

class Conv1d : public Module {
 public:
  using Options = ConvLayerOptions<int64_t>;
  Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  Tensor& weight;  ///< [out, in / groups, K]
  Tensor& bias;    ///< [out], or undefined

 protected:
  std::string extra_repr() const override;

 private:
  Options options_;
};

class Conv3d : public Module {
 public:
  using Options = ConvLayerOptions<Size3>;
  Conv3d(int64_t in_channels, int64_t out_channels, Size3 kernel_size, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  Tensor& weight;  ///< [out, in / groups, KD, KH, KW]
  Tensor& bias;    ///< [out], or undefined

 protected:
  std::string extra_repr() const override;

 private:
  Options options_;
};

class ConvTranspose1d : public Module {
 public:
  using Options = ConvTransposeLayerOptions<int64_t>;
  ConvTranspose1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  Tensor& weight;  ///< [in, out / groups, K]
  Tensor& bias;    ///< [out], or undefined

 protected:
  std::string extra_repr() const override;

 private:
  Options options_;
};

class ConvTranspose3d : public Module {
 public:
  using Options = ConvTransposeLayerOptions<Size3>;
  ConvTranspose3d(int64_t in_channels, int64_t out_channels, Size3 kernel_size, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  Tensor& weight;  ///< [in, out / groups, KD, KH, KW]
  Tensor& bias;    ///< [out], or undefined

 protected:
  std::string extra_repr() const override;

 private:
  Options options_;
};

}  // namespace tessera::nn
