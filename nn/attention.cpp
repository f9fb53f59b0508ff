#include "nn/attention.h"

#include "autograd/ops/attention.h"
#include "core/errors/require.h"

namespace tessera::nn {

using namespace detail;

namespace {

int64_t checked_head_dim(std::string_view op, int64_t embed_dim, int64_t num_heads,
                         const MultiheadAttentionOptions& options) {
  require_probability(op, "dropout", options.dropout);
  if (embed_dim < 1 || num_heads < 1 || embed_dim % num_heads != 0) {
    fail("{}: a width of {} cannot be divided among {} heads", op, embed_dim, num_heads);
  }
  return embed_dim / num_heads;
}

int64_t group_size_of(int64_t num_heads, const MultiheadAttentionOptions& options) {
  if (!options.num_kv_heads) return 1;
  const int64_t shared = *options.num_kv_heads;
  if (shared < 1 || shared > num_heads || num_heads % shared != 0) {
    fail("attention: num_kv_heads is {}; it must divide the {} heads", shared, num_heads);
  }
  return num_heads / shared;
}

Tensor sequence(std::string_view op, const Tensor& x) {
  if (x.dim() < 2)
    fail("{}: the input has shape {}; it must be [batch, tokens, width] or [tokens, width]", op, x.shape());
  return x;
}

/// The number of heads follows from the projections, so that it stays right under tensor parallelism.
Tensor attend(const std::vector<Tensor>& qkv, const Tensor& mask, int64_t head_dim,
              const MultiheadAttentionOptions& options, bool training) {
  const auto heads = [&](const Tensor& x) {
    return x.unflatten(-1, {x.size(-1) / head_dim, head_dim}).transpose(-3, -2);
  };
  return scaled_dot_product_attention(heads(qkv[0]), heads(qkv[1]), heads(qkv[2]),
                                      {.attn_mask = mask,
                                       .dropout_p = training ? options.dropout : 0,
                                       .is_causal = options.is_causal,
                                       .enable_gqa = options.num_kv_heads.has_value()})
      .transpose(-3, -2)
      .flatten(-2);
}

std::string settings(int64_t head_dim, const MultiheadAttentionOptions& options) {
  return text("head_dim={}{}{}", head_dim, options.dropout > 0 ? text(", dropout={}", options.dropout) : "",
              options.is_causal ? ", causal" : "");
}

}  // namespace

SelfAttention::SelfAttention(int64_t embed_dim, int64_t num_heads, const Options& options)
    : qkv(add<Linear>("qkv", embed_dim, embed_dim + 2 * (embed_dim / group_size_of(num_heads, options)),
                      {.bias = options.bias})),
      proj(add<Linear>("proj", embed_dim, embed_dim, {.bias = options.bias})),
      head_dim_(checked_head_dim("SelfAttention", embed_dim, num_heads, options)),
      group_size_(group_size_of(num_heads, options)),
      options_(options) {}

Tensor SelfAttention::forward(const Tensor& x, const Tensor& mask) {
  const Tensor packed = qkv(sequence("SelfAttention", x));
  const int64_t shared = packed.size(-1) / (group_size_ + 2);
  const std::vector<Tensor> parts = packed.split_with_sizes({group_size_ * shared, shared, shared}, -1);
  return proj(attend(parts, mask, head_dim_, options_, is_training()));
}

std::string SelfAttention::extra_repr() const { return settings(head_dim_, options_); }

MultiheadAttention::MultiheadAttention(int64_t embed_dim, int64_t num_heads, const Options& options)
    : q_proj(add<Linear>("q_proj", embed_dim, embed_dim, {.bias = options.bias})),
      k_proj(add<Linear>("k_proj", embed_dim, embed_dim / group_size_of(num_heads, options), {.bias = options.bias})),
      v_proj(add<Linear>("v_proj", embed_dim, embed_dim / group_size_of(num_heads, options), {.bias = options.bias})),
      out_proj(add<Linear>("out_proj", embed_dim, embed_dim, {.bias = options.bias})),
      head_dim_(checked_head_dim("MultiheadAttention", embed_dim, num_heads, options)),
      options_(options) {}

Tensor MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask) {
  constexpr std::string_view op = "MultiheadAttention";
  return out_proj(attend({q_proj(sequence(op, query)), k_proj(sequence(op, key)), v_proj(sequence(op, value))}, mask,
                         head_dim_, options_, is_training()));
}

std::string MultiheadAttention::extra_repr() const { return settings(head_dim_, options_); }

}  // namespace tessera::nn
