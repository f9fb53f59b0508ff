#pragma once

#include <cstdint>

#include "core/ops/operation.h"

// One LSTM or GRU layer over all T steps of N sequences. The conventions of core/ops/ops.h apply, and all arrays are
// rows of f32 or f64. With H hidden units, G is 4 H for an LSTM (gates i, f, g, o) and 3 H for a GRU (r, z, n).
// Both operations are defined by their composed forms, which a backend may replace with a kernel.
namespace tessera::detail::op {

enum class RecurrentCell : uint8_t { lstm, gru };

/// What the forward pass writes for every step, and the backward pass reads.
template <class Operand>
struct RecurrentTrace {
  Operand gates;   ///< [T, N, G], activated. In place of n, a GRU keeps the term that r multiplies.
  Operand cells;   ///< [T, N, H]: an LSTM's cell states, or a GRU's candidates n.
  Operand hidden;  ///< [T, N, H].

  TESSERA_FIELDS(gates, cells, hidden)
};

struct Recurrence {
  RecurrentCell cell = RecurrentCell::lstm;
  In projected;  ///< [T, N, G]: the inputs' share of the gates.
  In weight;     ///< [G, H].
  In bias;       ///< Optional, [G].
  In h0;         ///< [N, H].
  In c0;         ///< [N, H], for an LSTM only.
  RecurrentTrace<Out> trace;

  TESSERA_OPERATION(Recurrence, cell, projected, weight, bias, h0, c0, trace)
  double flops() const { return 2.0 * static_cast<double>(projected.numel() * weight.size(1)); }
  void compose(const Composer& parts) const;
};

/// Backpropagates through time. The gradients of the weight and the bias follow from `dproducts`.
struct RecurrenceGrad {
  RecurrentCell cell = RecurrentCell::lstm;
  In dhidden;  ///< Optional, [T, N, H].
  In dcells;   ///< Optional, [T, N, H], for an LSTM only.
  In weight, h0, c0;
  RecurrentTrace<In> trace;
  Out dprojected;
  Out dproducts;  ///< [T, N, G], the gradient of h W^T + bias. An LSTM has none, because it equals `dprojected`.
  Out dh0;
  Out dc0;  ///< For an LSTM only.

  TESSERA_OPERATION(RecurrenceGrad, cell, dhidden, dcells, weight, h0, c0, trace, dprojected, dproducts, dh0, dc0)
  double flops() const { return 2.0 * static_cast<double>(dprojected.numel() * weight.size(1)); }
  void compose(const Composer& parts) const;
};

}  // namespace tessera::detail::op
