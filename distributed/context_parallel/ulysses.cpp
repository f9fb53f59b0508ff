#include "distributed/context_parallel/ulysses.h"

#include <numeric>

#include "autograd/ops/join.h"
#include "autograd/ops/support.h"
#include "core/dispatch/context.h"
#include "distributed/functional.h"
#include "distributed/tensor_parallel/partition.h"

namespace tessera::detail {
namespace {

constexpr std::string_view attention_name = "scaled_dot_product_attention";

// Of attention's arguments, which are [..., heads, tokens, features].
constexpr int head_dim = -3;
constexpr int token_dim = -2;
/// The queries' dimension, and the heads', among the weights [B, H, L, S] that dropout draws for.
constexpr int weights_head_dim = 1;
constexpr int weights_query_dim = 2;

int64_t heads_in(const Tensor& x) { return x.dim() < 3 ? 1 : x.size(head_dim); }

/// Attention to keys that every rank holds in full, such as an encoder's, needs no exchange.
Tensor attend_to_whole_keys(const Tensor& query, const Tensor& key, const Tensor& value,
                            const AttentionOptions& options) {
  SequenceSplit alone = sequence_split();
  alone.exchange = nullptr;
  if (!alone.is_split(query.size(token_dim))) {
    alone = {.checker = alone.checker};
  } else if (options.is_causal || options.causal_lower_right || options.positions.defined()) {
    fail<InputError>(
        "{}: under context parallelism, query {} holds a rank's tokens and key {} does not, so causal attention and "
        "positions cannot place the queries; give a mask, or keys for the same tokens",
        attention_name, query.shape(), key.shape());
  } else {
    alone.draw_dim = weights_query_dim;
  }
  const ScopedValue no_exchange(sequence_split(), alone);
  return scaled_dot_product_attention(query, key, value, options);
}

}  // namespace

Tensor Ulysses::gather(const Tensor& part, int64_t dim) const {
  const ScopedValue unchecked(sequence_split().checker, nullptr);
  return cat(dist::all_gather(part, group_), dim);
}

/// Sends each rank one slice of `split_dim`, and joins what arrives along `join_dim`. Both are negative.
Tensor Ulysses::exchange(const Tensor& x, int64_t split_dim, int64_t join_dim) const {
  const int64_t ranks = group_.size();
  const Tensor sent = x.unflatten(split_dim, {ranks, x.size(split_dim) / ranks}).movedim(split_dim - 1, 0);
  return dist::all_to_all_single(sent, {}, {}, group_).movedim(0, join_dim - 1).flatten(join_dim - 1, join_dim);
}

/// Maps [..., H, tokens, D] to [..., H / ranks, all tokens, D]. Key heads that the ranks do not divide are repeated
/// first, so that each rank gets those of its own query heads.
Tensor Ulysses::own_heads(const Tensor& x) const {
  // With the heads of a token side by side, as projections leave them, the copies move long runs.
  Tensor by_token = (x.dim() < 3 ? x.unsqueeze(0) : x).transpose(head_dim, token_dim);
  const int64_t copies = group_.size() / std::gcd<int64_t>(heads_in(x), group_.size());
  if (copies > 1) {
    const Shape shape = by_token.shape();
    by_token = by_token.unsqueeze(-2).expand(with_inserted(shape, shape.size() - 1, copies)).flatten(-3, -2);
  }
  return exchange(by_token, -2, -3).transpose(head_dim, token_dim);
}

Tensor Ulysses::mask_of_own_heads(Tensor mask, int64_t heads) const {
  const SequenceSplit& split = sequence_split();
  const auto is_split = [&](int dim) { return mask.dim() >= -dim && split.is_split(mask.size(dim)); };
  if (is_split(-1) && is_split(-2)) {
    fail<InputError>(
        "{}: under context parallelism, mask {} covers only this rank's {} of the {} tokens; give it all the keys, "
        "with nn::whole_sequence, or use is_causal and positions",
        attention_name, mask.shape(), split.count, split.whole);
  }
  if (heads_in(mask) != 1 && heads_in(mask) != heads) {
    fail("{}: mask {} does not broadcast to {} heads", attention_name, mask.shape(), heads);
  }
  for (const int dim : {-1, -2}) {
    if (!is_split(dim)) continue;
    require_tokens(mask, dim, "mask");
    mask = gather(mask, dim);
  }
  const int64_t own = heads / group_.size();
  return heads_in(mask) == 1 ? mask : mask.narrow(head_dim, own * group_.rank(), own);
}

void Ulysses::require_tokens(const Tensor& x, int dim, std::string_view name) const {
  if (tracker_ != nullptr) tracker_->require_tokens(array_of(x), dim, name);
}

Tensor Ulysses::attend_by_heads(const Tensor& query, const Tensor& key, const Tensor& value,
                                AttentionOptions options) const {
  const int64_t heads = query.size(head_dim);
  if (options.attn_mask.defined()) options.attn_mask = mask_of_own_heads(options.attn_mask, heads);
  if (Tensor& positions = options.positions;
      positions.defined() && positions.dim() > 0 && sequence_split().is_split(positions.size(-1))) {
    require_tokens(positions, -1, "positions");
    positions = gather(positions, -1);
  }
  // A single key head, which broadcast before, has been repeated for each rank.
  options.enable_gqa = true;

  const int64_t own = heads / group_.size();
  const ScopedValue by_heads(sequence_split(), {.rank = group_.rank(),
                                                .ranks = group_.size(),
                                                .first = own * group_.rank(),
                                                .count = own,
                                                .whole = heads,
                                                .draw_dim = weights_head_dim});
  // Under autocast, 16 bits travel. Every rank must start the exchanges in one order, so each has its own statement.
  const DType dtype = product_type(attention_name, {query, key, value});
  const Tensor own_query = own_heads(query.to(dtype));
  const Tensor own_key = own_heads(key.to(dtype));
  const Tensor own_value = own_heads(value.to(dtype));
  const Tensor out = scaled_dot_product_attention(own_query, own_key, own_value, options);
  return exchange(out.transpose(head_dim, token_dim), -3, -2).transpose(head_dim, token_dim);
}

Tensor Ulysses::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                       const AttentionOptions& options) const {
  const SequenceSplit& split = sequence_split();
  if (!split.is_split(key.size(token_dim))) return attend_to_whole_keys(query, key, value, options);
  if (!split.is_split(query.size(token_dim))) {
    fail<InputError>(
        "{}: under context parallelism, key {} holds a rank's {} of the {} tokens and query {} does not; call "
        "nn::whole_sequence on the keys and values",
        attention_name, key.shape(), split.count, split.whole, query.shape());
  }
  if (query.dim() < 4) {
    fail<InputError>("{}: context parallelism splits the heads, so query {} must be [B, heads, L, D]", attention_name,
                     query.shape());
  }
  const int64_t heads = query.size(head_dim);
  if (heads % group_.size() != 0) {
    fail<InputError>("{}: {} context ranks cannot split the {} heads of query {}; use {} context ranks", attention_name,
                     group_.size(), heads, query.shape(), rank_counts_dividing(heads));
  }
  for (const Tensor& shared : {key, value}) {
    const int64_t groups = heads_in(shared);
    if (groups == heads || groups == 1 || (options.enable_gqa && groups > 0 && heads % groups == 0)) continue;
    fail("{}: the heads of {} must equal those of query {} or, with enable_gqa, divide them", attention_name,
         shared.shape(), query.shape());
  }
  require_tokens(query, token_dim, "query");
  require_tokens(key, token_dim, "key");
  Tensor out = attend_by_heads(query, key, value, options);
  if (split.checker != nullptr) split.checker->mark(array_of(out), static_cast<int>(out.dim()) + token_dim);
  return out;
}

}  // namespace tessera::detail
