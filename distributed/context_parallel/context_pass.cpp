#include "distributed/context_parallel/context_pass.h"

#include <algorithm>
#include <vector>

#include "core/errors/fail.h"
#include "distributed/tensor_parallel/partition.h"
#include "nn/models/causal_lm.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

/// The indices of the batch's tensors that hold the sequence, ascending. There is at least one.
std::vector<int64_t> sequence_inputs_of(std::string_view op, const ParallelState& state, const data::Batch& batch) {
  const std::vector<int64_t>& named = state.options.context.sequence_inputs;
  const int64_t count = std::ssize(batch.tensors);
  for (const int64_t index : named) {
    if (index >= 0 && index < count && batch[index].dim() >= 2) continue;
    fail<InputError>("{}: sequence input {} must be one of the batch's {} tensors, with the shape [B, L, ...]", op,
                     index, count);
  }
  std::vector<int64_t> indices;
  for (int64_t index = 0; index < count; ++index) {
    if (named.empty() ? batch[index].dim() >= 2 : std::ranges::count(named, index) > 0) indices.push_back(index);
  }
  if (indices.empty()) fail<InputError>("{}: context parallelism needs tokens [B, L], and the batch has none", op);
  return indices;
}

/// Whether an input that stays whole has a dimension of `count`, which operations would take for the rank's tokens.
bool has_lookalike(const data::Batch& batch, const std::vector<int64_t>& sequence_inputs, int64_t count) {
  for (int64_t index = 0; index < std::ssize(batch.tensors); ++index) {
    if (std::ranges::count(sequence_inputs, index) > 0) continue;
    for (int64_t dim = 1; dim < batch[index].dim(); ++dim) {
      if (batch[index].size(dim) == count) return true;
    }
  }
  return false;
}

}  // namespace

bool has_sequence_inputs(const nn::ModuleBase& model, const dist::ContextOptions& options) {
  return !options.sequence_inputs.empty() || dynamic_cast<const nn::CausalLM*>(&model) != nullptr;
}

void check_context_axis(const ParallelState& state) {
  const int ranks = state.mesh.context().size();
  if (ranks == 1) return;
  if (!has_sequence_inputs(*state.model, state.options.context)) {
    fail<InputError>(
        "parallelize: {} context ranks need to know which inputs of a {} hold the sequence; set "
        "ParallelOptions::context.sequence_inputs, or use 1 context rank",
        ranks, class_name(*state.model));
  }
  const auto* decoder = dynamic_cast<const nn::CausalLM*>(state.model);
  if (decoder == nullptr) return;
  const int64_t heads = decoder->config().num_attention_heads;
  // A user's plan may leave the heads whole, and one that cannot split them has its own message.
  const int tensor_ranks = state.options.plan.empty() ? state.mesh.tensor().size() : 1;
  if (heads % tensor_ranks != 0 || heads / tensor_ranks % ranks == 0) return;
  fail<InputError>("parallelize: {} context ranks cannot split {} heads{}; use {} context ranks", ranks,
                   heads / tensor_ranks,
                   tensor_ranks > 1 ? text(", which each of {} tensor ranks has of the {}", tensor_ranks, heads) : "",
                   rank_counts_dividing(heads / tensor_ranks));
}

Tensor own_part(const ParallelState& state, const Tensor& whole) {
  const dist::ProcessGroup& group = state.mesh.context();
  const int64_t count = whole.size(1) / group.size();
  const Tensor part = whole.narrow(1, count * group.rank(), count);
  return part.is_contiguous() ? part.clone() : part.contiguous();
}

data::Batch own_tokens(std::string_view op, const ParallelState& state, const data::Batch& batch) {
  const dist::ProcessGroup& group = state.mesh.context();
  if (group.size() == 1) return batch;
  const std::vector<int64_t> indices = sequence_inputs_of(op, state, batch);
  const int64_t whole = batch[indices[0]].size(1);
  const int64_t count = whole / group.size();
  // A single token could not be told from a dimension that broadcasts.
  if (whole % group.size() != 0 || count < 2) {
    fail<InputError>("{}: {} context ranks cannot split {} tokens into equal parts of 2 or more; pad them to {}", op,
                     group.size(), whole, std::max<int64_t>(count + 1, 2) * group.size());
  }
  data::Batch own = batch;
  for (const int64_t index : indices) {
    if (batch[index].size(1) != whole) {
      fail<InputError>(
          "{}: the batch's tensors {} and {} are {} and {}, but sequence inputs must have one length in dimension 1; "
          "list those that do in ParallelOptions::context.sequence_inputs",
          op, indices[0], index, batch[indices[0]].shape(), batch[index].shape());
    }
    own.tensors[index] = own_part(state, batch[index]);
  }
  return own;
}

ContextPass::ContextPass(const ParallelState& state, const data::Batch& own, bool* is_checked)
    : is_checked_(is_checked) {
  const dist::ProcessGroup& group = state.mesh.context();
  if (group.size() == 1) return;
  const std::vector<int64_t> indices = sequence_inputs_of("Parallel", state, own);
  const int64_t count = own[indices[0]].size(1);
  const int64_t whole = count * group.size();
  const bool needs_check = is_checked != nullptr && (!*is_checked || has_lookalike(own, indices, count));
  if (state.options.context.check_model && needs_check && own.size() > 0) {
    tracker_ = std::make_unique<TokenTracker>(count, whole);
    for (const int64_t index : indices) tracker_->mark(array_of(own[index]), 1);
  }
  split_.emplace(sequence_split(), SequenceSplit{.rank = group.rank(),
                                                 .ranks = group.size(),
                                                 .first = count * group.rank(),
                                                 .count = count,
                                                 .whole = whole,
                                                 .exchange = &exchange_.emplace(group, tracker_.get()),
                                                 .checker = tracker_.get()});
}

ContextPass::~ContextPass() {
  if (tracker_ != nullptr) *is_checked_ = !tracker_->has_refused();
}

}  // namespace tessera::detail
