#pragma once

#include "autograd/engine/sequence_split.h"
#include "distributed/context_parallel/token_tracker.h"
#include "distributed/process_group.h"

namespace tessera::detail {

/// Attention as in DeepSpeed-Ulysses. An all-to-all trades each rank's part of the tokens, for all heads, for all the
/// tokens of a part of the heads. The usual kernel then runs, and another all-to-all trades its result back.
class Ulysses final : public SequenceExchange {
 public:
  /// `tracker` may be null. Both outlive the object.
  Ulysses(const dist::ProcessGroup& group, TokenTracker* tracker) : group_(group), tracker_(tracker) {}

  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                const AttentionOptions& options) const override;
  Tensor gather(const Tensor& part, int64_t dim) const override;

 private:
  Tensor attend_by_heads(const Tensor& query, const Tensor& key, const Tensor& value, AttentionOptions options) const;
  Tensor exchange(const Tensor& x, int64_t split_dim, int64_t join_dim) const;
  Tensor own_heads(const Tensor& x) const;
  Tensor mask_of_own_heads(Tensor mask, int64_t heads) const;
  void require_tokens(const Tensor& x, int dim, std::string_view name) const;

  const dist::ProcessGroup& group_;
  TokenTracker* tracker_;
};

}  // namespace tessera::detail
