#include "autograd/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "autograd/engine/sequence_split.h"
#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/dropout.h"
#include "autograd/ops/join.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"
#include "core/array/storage.h"
#include "core/dispatch/fallbacks.h"

namespace tessera {

using namespace detail;

namespace {

constexpr std::string_view name = "scaled_dot_product_attention";

/// [..., rows, columns] as [B, H, rows, columns].
Tensor as_heads(const Tensor& x, const Shape& batch, int64_t rows, int64_t columns) {
  Tensor heads = x.expand(with_matrix(batch, rows, columns));
  while (heads.dim() < 4) heads = heads.unsqueeze(-3);
  return heads.flatten(0, -4);
}

Array with_unit_last_stride(const Array& x) {
  if (x.size(3) == 1) return x.as_strided(x.shape(), with_size(x.strides(), 3, 1), x.offset());
  return x.stride(3) == 1 ? x : contiguous(x);
}

/// [B, H, L, E] with the heads of a token side by side, so that joining them needs no copy.
Array empty_heads(const Shape& shape, const Array& like) {
  return Array::empty_strided(shape, strides_in_order(shape, {0, 2, 1, 3}), like.dtype(), like.device());
}

/// If q, k and v tile one packed projection, their gradients tile one buffer likewise and need no copy to be joined.
void allocate_grads(op::AttentionGrad& grad) {
  const Array& q = grad.in.q;
  const Array& k = grad.in.k;
  const Array& v = grad.in.v;
  const int64_t gap = k.offset() - q.offset();
  const auto is_twin = [&](const Array& x) {
    return x.storage() == q.storage() && x.shape() == q.shape() && x.strides() == q.strides();
  };
  if (is_twin(k) && is_twin(v) && gap > 0 && v.offset() - k.offset() == gap) {
    const Array packed = q.as_strided(with_inserted(q.shape(), 0, 3), with_inserted(q.strides(), 0, gap), q.offset());
    if (packed.is_dense()) {
      const Array grads = Array::empty_strided(packed.shape(), packed.strides(), q.dtype(), q.device());
      grad.dq = grads.select(0, 0);
      grad.dk = grads.select(0, 1);
      grad.dv = grads.select(0, 2);
      return;
    }
  }
  grad.dq = empty_heads(q.shape(), q);
  grad.dk = empty_heads(k.shape(), k);
  grad.dv = empty_heads(v.shape(), v);
}

/// Repeats each head, in dimension -3, so that there are `heads`.
Tensor with_heads(const Tensor& x, int64_t heads) {
  if (x.size(-3) == heads) return x;
  return x.unsqueeze(-3).expand(with_inserted(x.shape(), x.dim() - 2, heads / x.size(-3))).flatten(-4, -3);
}

/// The operands as op::AttentionInputs describes them. The last two are optional.
struct Heads {
  Tensor query, key, value, mask, positions;
};

/// Scores and weights are f32 or wider, as in the fused kernels. `drop` applies dropout to the weights.
Tensor composed(const Heads& in, op::AttentionRule rule, const std::function<Tensor(const Tensor&)>& drop) {
  const auto& [query, key, value, mask, positions] = in;
  const AutocastGuard exact_types(std::nullopt);
  const DType wide = compute_type(query.dtype());
  Tensor scores = matmul(query.to(wide) * rule.scale, with_heads(key, query.size(1)).to(wide).transpose(-2, -1));
  if (mask.defined()) scores = scores + mask;
  const auto of_queries = [&](const Tensor& of_keys) {
    return of_keys.narrow(-1, rule.query_offset, in.query.size(2)).unsqueeze(-1);
  };
  if (rule.causal) {
    const Tensor places = arange(std::max(key.size(2), query.size(2)), {.device = query.device()});
    scores = where(places.narrow(0, 0, key.size(2)) <= of_queries(places), scores, -HUGE_VAL);
  }
  if (positions.defined()) {
    const Tensor documents = (positions == 0).cumsum(1).unsqueeze(1);
    scores = where(documents.unsqueeze(2) == of_queries(documents), scores, -HUGE_VAL);
  }
  return matmul(drop(masked_softmax(scores)).to(value.dtype()), with_heads(value, query.size(1)));
}

struct AttentionBackward {
  enum class Input : uint8_t { query, key, value };
  enum class Saved : uint8_t { q, k, v, mask, kept, positions, out, logsumexp };

  op::AttentionRule rule;

  void operator()(Backward& pass) const {
    if (pass.creates_graph()) return by_composed_form(pass);
    op::AttentionGrad grad{
        .rule = rule,
        .dout = pass.grad().is_broadcast() ? contiguous(pass.grad()) : with_unit_last_stride(pass.grad()),
        .in = {.q = pass.saved(Saved::q),
               .k = pass.saved(Saved::k),
               .v = pass.saved(Saved::v),
               .mask = pass.saved(Saved::mask),
               .kept = pass.saved(Saved::kept),
               .positions = pass.saved(Saved::positions)},
        .out = pass.saved(Saved::out),
        .logsumexp = pass.saved(Saved::logsumexp)};
    allocate_grads(grad);
    launch(grad);
    pass.set(Input::query, grad.dq);
    pass.set(Input::key, grad.dk);
    pass.set(Input::value, grad.dv);
  }

  void by_composed_form(Backward& pass) const {
    const Tensor mask = wrap(pass.saved(Saved::mask));
    const Tensor kept = wrap(pass.saved(Saved::kept));
    const Tensor positions = wrap(pass.saved(Saved::positions));
    const auto drop = [&](const Tensor& weights) {
      return kept.defined() ? weights * kept * rule.dropout_scale : weights;
    };
    pass.set_composed(
        {pass.saved(Saved::q), pass.saved(Saved::k), pass.saved(Saved::v)}, [&](const std::vector<Tensor>& inputs) {
          const auto input = [&](Input place) { return inputs[Position(place)]; };
          return std::vector{
              composed({input(Input::query), input(Input::key), input(Input::value), mask, positions}, rule, drop)};
        });
  }
};

/// Undefined, having drawn nothing, for arguments that the kernels do not take.
Tensor fused(const Heads& heads, op::AttentionRule rule, const AttentionOptions& options) {
  const auto& [query, key, value, mask, positions] = heads;
  const double dropout_p = options.dropout_p;
  if (query.numel() == 0 || value.numel() == 0) return {};
  Array kept;
  if (dropout_p > 0) kept = Array::unallocated(with_size(query.shape(), 3, key.size(2)), query.dtype(), query.device());
  op::Attention attention{.rule = rule,
                          .in = {.q = with_unit_last_stride(array_of(query)),
                                 .k = with_unit_last_stride(array_of(key)),
                                 .v = with_unit_last_stride(array_of(value)),
                                 .mask = array_or_none(mask),
                                 .kept = kept,
                                 .positions = contiguous(array_or_none(positions), DType::i64)}};
  const op::AttentionInputs& in = attention.in;
  // cuDNN's backward pass takes the weights from an f32 logsumexp, in which a mask such as -1e9 absorbs log(keys).
  if (query.device().is_cuda() && mask.defined() && options.attn_mask.dtype() != DType::boolean) {
    note_fallback({.op = attention}, "flash attention takes only bool masks; products and softmax run instead");
    return {};
  }
  if (tracks(mask)) return {};
  attention.out = empty_heads(with_size(query.shape(), 3, value.size(3)), in.q);
  attention.logsumexp = Array::empty(with_erased(query.shape(), 3), compute_type(query.dtype()), query.device());
  if (kept.defined()) {
    kept.storage()->acquire();
    // The composed form's weights would inherit this rank, and both forms must draw the same mask.
    fill_dropout_mask(kept, dropout_p, sharding_of_result({query, key, mask}).tensor_rank);
  }
  launch(attention);
  return record(name, {query, key, value}, attention.out,
                {in.q, in.k, in.v, in.mask, kept, in.positions, attention.out, attention.logsumexp},
                AttentionBackward{rule});
}

Tensor additive_mask(const Tensor& mask, const Tensor& query, const Shape& scores, DType dtype) {
  require_same_device(name, {query, mask});
  if (!broadcasts_to(mask.shape(), scores)) {
    fail("{}: mask {} does not broadcast to the scores {}", name, mask.shape(), scores);
  }
  if (mask.dtype() == DType::boolean)
    return where(mask, zeros({}, {.dtype = dtype, .device = mask.device()}), -HUGE_VAL);
  if (!is_floating_point(mask.dtype())) fail("{}: the mask is {}; it must be bool or floating", name, mask.dtype());
  return mask.to(dtype);
}

op::AttentionRule rule_for(const Tensor& query, int64_t keys, const AttentionOptions& options) {
  op::AttentionRule rule{.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1)))),
                         .causal = options.is_causal,
                         .dropout_scale = options.dropout_p == 1 ? 1 : 1 / (1 - options.dropout_p)};
  if (!options.causal_lower_right) return rule;
  const int64_t queries = query.size(-2);
  if (queries > keys) {
    fail("{}: with causal_lower_right the {} queries are the last of the keys, but there are only {} keys", name,
         queries, keys);
  }
  rule.causal = true;
  rule.query_offset = keys - queries;
  return rule;
}

/// The keys' positions as [B, S], for the samples of `as_heads`.
Tensor positions_of_samples(const Tensor& query, Shape batch, int64_t keys, const AttentionOptions& options) {
  const Tensor& positions = options.positions;
  require_same_device(name, {query, positions});
  if (positions.dtype() != DType::i64 && positions.dtype() != DType::i32)
    fail("{}: positions are {}; they must be i64 or i32", name, positions.dtype());
  const int64_t samples = batch.empty() ? 1 : batch[0];
  if (positions.shape() != Shape{keys} && positions.shape() != Shape{1, keys} &&
      positions.shape() != Shape{samples, keys}) {
    fail("{}: positions {} must be [{}] or [{}, {}], with one for each key", name, positions.shape(), keys, samples,
         keys);
  }
  if (query.size(-2) != keys && !options.causal_lower_right) {
    fail(
        "{}: positions need as many queries as keys, not {} and {}; if the queries are the last keys, set "
        "causal_lower_right",
        name, query.size(-2), keys);
  }
  if (batch.size() > 1) batch[batch.size() - 1] = 1;
  Shape given = filled_shape(batch.size(), 1);
  if (positions.dim() == 2 && !batch.empty()) given[0] = positions.size(0);
  return as_heads(positions.reshape(with_matrix(given, 1, keys)), batch, 1, keys).flatten(1);
}

/// The batch of keys or values, as if each query head had its own.
Shape ungrouped_batch(const Tensor& x, const Tensor& query) {
  if (x.dim() < 3 || query.dim() < 3 || x.size(-3) == 0 || query.size(-3) % x.size(-3) != 0) {
    fail("{}: with enable_gqa, the heads of {}, in dimension -3, must divide those of query {}", name, x.shape(),
         query.shape());
  }
  return with_size(batch_of(x), x.dim() - 3, query.size(-3));
}

/// The fewest heads that keys and values can both be repeated to. One that broadcasts is a group like any other.
int64_t shared_heads(const Tensor& key, const Tensor& value) {
  const auto heads = [](const Tensor& x) { return x.dim() < 3 ? 1 : x.size(-3); };
  return std::lcm(heads(key), heads(value));
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  impl_of(key, name);
  impl_of(value, name);
  const DType dtype = product_type(name, {query, key, value});
  require_probability(name, "dropout_p", options.dropout_p);
  if (query.dim() < 2 || key.dim() < 2 || value.dim() < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail("{}: query {}, key {} and value {} must be [..., L, D], [..., S, D] and [..., S, E]", name, query.shape(),
         key.shape(), value.shape());
  }
  if (const SequenceExchange* ranks = sequence_split().exchange) return ranks->attend(query, key, value, options);
  const auto full_batch = [&](const Tensor& x) { return options.enable_gqa ? ungrouped_batch(x, query) : batch_of(x); };
  const Shape batch =
      broadcast_shapes(name, broadcast_shapes(name, batch_of(query), full_batch(key)), full_batch(value));
  const int64_t queries = query.size(-2);
  const int64_t keys = key.size(-2);
  // `as_heads` reads a lone leading dimension as the samples.
  const int64_t groups = batch.size() == 1 ? batch[0] : shared_heads(key, value);
  const auto as_groups = [&](const Tensor& x) {
    const Shape grouped = batch.empty() ? batch : with_size(batch, batch.size() - 1, groups);
    return as_heads(x.dim() < 3 || x.size(-3) == 1 ? x : with_heads(x, groups), grouped, keys, x.size(-1));
  };
  Heads heads{.query = as_heads(query.to(dtype), batch, queries, query.size(-1)),
              .key = as_groups(key.to(dtype)),
              .value = as_groups(value.to(dtype))};
  if (options.attn_mask.defined()) {
    const Tensor added = additive_mask(options.attn_mask, query, with_matrix(batch, queries, keys), dtype);
    heads.mask = as_heads(added, batch, queries, keys);
  }
  if (options.positions.defined()) heads.positions = positions_of_samples(query, batch, keys, options);

  const op::AttentionRule rule = rule_for(query, keys, options);
  Tensor out = fused(heads, rule, options);
  const auto drop = [&](const Tensor& weights) { return dropout(weights, options.dropout_p); };
  if (!out.defined()) out = composed(heads, rule, drop);
  return batch.size() == 2 ? out : out.reshape(with_matrix(batch, queries, value.size(-1)));
}

}  // namespace tessera
