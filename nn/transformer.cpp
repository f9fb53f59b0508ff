#include "nn/transformer.h"

#include "autograd/ops/dropout.h"
#include "core/errors/require.h"

namespace tessera::nn {

using namespace detail;

FeedForward::FeedForward(int64_t width, int64_t hidden_width, const Options& options)
    : fc1(add<Linear>("fc1", width, hidden_width, {.bias = options.bias})),
      fc2(add<Linear>("fc2", hidden_width, width, {.bias = options.bias})),
      options_(options) {
  require_probability("FeedForward", "dropout", options.dropout);
}

Tensor FeedForward::forward(const Tensor& x) {
  return fc2(dropout(gelu(fc1(x), options_.gelu), options_.dropout, is_training()));
}

TransformerBlock::TransformerBlock(int64_t width, int64_t num_heads, const Options& options)
    : norm1(add<LayerNorm>("norm1", width, {.eps = options.eps, .bias = options.bias})),
      attn(add<SelfAttention>(
          "attn", width, num_heads,
          {.dropout = options.attention_dropout, .bias = options.bias, .is_causal = options.is_causal})),
      norm2(add<LayerNorm>("norm2", width, {.eps = options.eps, .bias = options.bias})),
      mlp(add<FeedForward>("mlp", width,
                           static_cast<int64_t>(static_cast<double>(width) *
                                                require_positive("TransformerBlock", "mlp_ratio", options.mlp_ratio)),
                           {.gelu = options.gelu, .dropout = options.dropout, .bias = options.bias})),
      options_(options) {
  require_probability("TransformerBlock", "drop_path", options.drop_path);
}

Tensor TransformerBlock::forward(const Tensor& x, const Tensor& mask) {
  const Tensor attended = x + drop(attn(norm1(x), mask));
  return attended + drop(mlp(norm2(attended)));
}

Tensor TransformerBlock::drop(const Tensor& branch) const {
  return drop_path(dropout(branch, options_.dropout, is_training()), options_.drop_path, is_training());
}

}  // namespace tessera::nn
