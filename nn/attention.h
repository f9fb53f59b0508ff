#pragma once

#include "linear.h"

// Sequences are [batch, tokens, width]. A mask broadcasts to [batch, heads, queries, keys]: a bool one is true where a
// query may look, and a floating one is added to the scores.
namespace tessera::nn {

struct MultiheadAttentionOptions {
  double dropout = 0;  ///< On the attention weights, in training.
  bool bias = true;
  bool is_causal = false;
  /// Fewer heads of keys and values, each shared by a group of query heads. Unset: as many as of queries.
  std::optional<int64_t> num_kv_heads{};
};

/// Attention of a sequence to itself, with one packed projection: q, k and v in turn, each head by head.
class SelfAttention : public ModuleOf<Tensor(const Tensor&, const Tensor&)> {
 public:
  using Options = MultiheadAttentionOptions;
  SelfAttention(int64_t embed_dim, int64_t num_heads, const Options& options = {});
  Tensor forward(const Tensor& x, const Tensor& mask) override;
  Tensor operator()(const Tensor& x, const Tensor& mask = {}) { return ModuleOf::operator()(x, mask); }
  int64_t head_dim() const { return head_dim_; }
  /// Query heads for each head of keys and values.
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

/// Attention of queries to keys and values, whose sequence may have another length.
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
