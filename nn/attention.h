#pragma once

#include "linear.h"

// Sequences are [batch, tokens, width]. A mask broadcasts to [batch, heads, queries, keys]. A bool mask is true where a
// query may attend, and a float mask is added to the scores.
namespace tessera::nn {

struct MultiheadAttentionOptions {
  double dropout = 0;  ///< Applied to the attention weights during training.
  bool bias = true;
  bool is_causal = false;
  /// The number of key and value heads, for grouped-query attention. The default is the number of query heads.
  std::optional<int64_t> num_kv_heads{};
};

/// Self-attention with one packed projection, whose outputs are q, k and v in turn, each ordered by head.
class SelfAttention : public ModuleOf<Tensor(const Tensor&, const Tensor&)> {
 public:
  using Options = MultiheadAttentionOptions;
  SelfAttention(int64_t embed_dim, int64_t num_heads, const Options& options = {});
  Tensor forward(const Tensor& x, const Tensor& mask) override;
  Tensor operator()(const Tensor& x, const Tensor& mask = {}) { return ModuleOf::operator()(x, mask); }
  int64_t head_dim() const { return head_dim_; }
  /// Returns the number of query heads for each key and value head.
  int64_t group_size() const { return group_size_; }

  Linear& qkv;
  Linear& proj;

 protected:
  std::string extra_repr() const override;

 private:
  int64_t head_dim_;
  int64_t group_size_;
  Options options_;
};

/// Multi-head attention with separate projections. Keys and values may have a different length from the queries.
class MultiheadAttention : public ModuleOf<Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&)> {
 public:
  using Options = MultiheadAttentionOptions;
  MultiheadAttention(int64_t embed_dim, int64_t num_heads, const Options& options = {});
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask) override;
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask = {}) {
    return ModuleOf::operator()(query, key, value, mask);
  }
  int64_t head_dim() const { return head_dim_; }

  Linear& q_proj;
  Linear& k_proj;
  Linear& v_proj;
  Linear& out_proj;

 protected:
  std::string extra_repr() const override;

 private:
  int64_t head_dim_;
  Options options_;
};

}  // namespace tessera::nn
