#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/dispatch/context.h"
#include "distributed/context_parallel/ulysses.h"
#include "distributed/parallel/parallel_state.h"

// Context parallelism. All the context ranks of a data rank are given the same samples. Each cuts its own part out of
// their sequences and runs the model on that, and they meet only in attention. To the sharding engine they are gradient
// peers like any others, and their losses are weighted as the data ranks' are.
namespace tessera::detail {

/// Whether it is known which of the model's inputs hold the sequence.
bool has_sequence_inputs(const nn::ModuleBase& model, const dist::ContextOptions& options);

/// Throws InputError for a model that the mesh's context axis cannot split.
void check_context_axis(const ParallelState& state);

/// A row-major copy of this rank's tokens of `whole` [B, L, ...].
Tensor own_part(const ParallelState& state, const Tensor& whole);

/// The batch, with copies of this rank's tokens in place of the sequence inputs.
data::Batch own_tokens(std::string_view op, const ParallelState& state, const data::Batch& batch);

/// While it lives, operations on this thread treat the sequence as split. Without a context axis it does nothing.
class ContextPass {
 public:
  /// `own` is from `own_tokens`, or is the first of its micro-batches. If `is_checked` points to false, the model is
  /// checked, and it becomes true unless the model is refused. A batch whose sizes are ambiguous is checked again.
  ContextPass(const ParallelState& state, const data::Batch& own, bool* is_checked = nullptr);
  ~ContextPass();
  ContextPass(const ContextPass&) = delete;
  ContextPass& operator=(const ContextPass&) = delete;

 private:
  bool* is_checked_;
  std::unique_ptr<TokenTracker> tracker_;
  std::optional<Ulysses> exchange_;
  std::optional<ScopedValue<SequenceSplit>> split_;
};

}  // namespace tessera::detail
