#pragma once

#include "../autograd/ops/patches.h"
#include "module.h"

// Layers that move pixels between space and channels.
namespace tessera::nn {

class Unfold : public Module {
 public:
  using Options = UnfoldOptions;
  explicit Unfold(Size2 kernel_size, const Options& options = {}) : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return unfold(x, kernel_size_, options_); }

 private:
  Size2 kernel_size_;
  Options options_;
};

class Fold : public Module {
 public:
  using Options = UnfoldOptions;
  Fold(Size2 output_size, Size2 kernel_size, const Options& options = {})
      : output_size_(output_size), kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) override { return fold(x, output_size_, kernel_size_, options_); }

 private:
  Size2 output_size_;
  Size2 kernel_size_;
  Options options_;
};

class PixelShuffle : public Module {
 public:
  explicit PixelShuffle(int64_t upscale_factor) : upscale_factor_(upscale_factor) {}
  Tensor forward(const Tensor& x) override { return pixel_shuffle(x, upscale_factor_); }

 private:
  int64_t upscale_factor_;
};

class PixelUnshuffle : public Module {
 public:
  explicit PixelUnshuffle(int64_t downscale_factor) : downscale_factor_(downscale_factor) {}
  Tensor forward(const Tensor& x) override { return pixel_unshuffle(x, downscale_factor_); }

 private:
  int64_t downscale_factor_;
};

}  // namespace tessera::nn
