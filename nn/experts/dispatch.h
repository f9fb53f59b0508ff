#pragma once

#include <cstdint>

#include "autograd/tensor.h"

namespace tessera::detail {

/// Makes a step that is being recorded as a graph run eagerly, since no two steps route alike.
void keep_step_eager();

/// Sorts tokens by the experts that they chose, and brings the results back. Both directions and both gradients only
/// gather rows, so no sum depends on the order in which a GPU's threads run.
class Dispatch {
 public:
  /// `chosen` is i64 [tokens, k]. The host waits for it, except on the meta device.
  Dispatch(const Tensor& chosen, int64_t experts);

  /// The rows of each expert, as i64 [experts] on the CPU.
  const Tensor& counts() const { return counts_; }
  /// Maps [tokens, width] to [tokens * k, width]. Each expert's rows are together, in the order of their tokens.
  Tensor to_experts(const Tensor& tokens) const;
  /// Maps such rows to [tokens, k, width].
  Tensor to_tokens(const Tensor& rows) const;

 private:
  int64_t tokens_;
  int64_t k_;
  Tensor choice_of_row_;  ///< An index into the flattened `chosen`.
  Tensor row_of_choice_;
  Tensor counts_;
};

}  // namespace tessera::detail
