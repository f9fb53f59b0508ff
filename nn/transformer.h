#pragma once

#include "../autograd/ops/elementwise.h"
#include "attention.h"
#include "normalization.h"

namespace tessera::nn {

struct FeedForwardOptions {
  GeluForm gelu = GeluForm::erf;
  double dropout = 0;  ///< Applied after the activation.
  bool bias = true;
};

/// Computes fc2(gelu(fc1(x))).
class FeedForward : public Module {
 public:
  using Options = FeedForwardOptions;
  FeedForward(int64_t width, int64_t hidden_width, const Options& options = {});
  Tensor forward(const Tensor& x) override;

  Linear& fc1;
  Linear& fc2;

 private:
  Options options_;
};

struct TransformerBlockOptions {
  double mlp_ratio = 4;
  GeluForm gelu = GeluForm::erf;
  double eps = 1e-5;
  double dropout = 0;  ///< Applied inside the feed-forward layer, and to the output of each branch.
  double attention_dropout = 0;
  double drop_path = 0;
  bool bias = true;
  bool is_causal = false;
};

/// A pre-norm block, with timm's parameter names: x + attn(norm1(x)), then x + mlp(norm2(x)).
class TransformerBlock : public ModuleOf<Tensor(const Tensor&, const Tensor&)> {
 public:
  using Options = TransformerBlockOptions;
  TransformerBlock(int64_t width, int64_t num_heads, const Options& options = {});
  Tensor forward(const Tensor& x, const Tensor& mask) override;
  Tensor operator()(const Tensor& x, const Tensor& mask = {}) { return ModuleOf::operator()(x, mask); }

  LayerNorm& norm1;
  SelfAttention& attn;
  LayerNorm& norm2;
  FeedForward& mlp;

 private:
  Tensor drop(const Tensor& branch) const;

  Options options_;
};

}  // namespace tessera::nn
