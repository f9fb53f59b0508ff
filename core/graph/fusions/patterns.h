#pragma once

#include <optional>

#include "core/graph/dataflow.h"
#include "core/ops/ops.h"

// Pieces of patterns that several fusions match.
//
// Each other pair of files in this folder is one fusion: the fused operation's struct, its composed form, and the
// functions that match it in a trace. A match looks at one step, and does nothing unless the pattern is there;
// core/graph/passes/rewrite.cpp gives their order. A fused kernel rounds what lies between its parts as those parts
// would, except in a product's epilogue on a GPU.
namespace tessera::detail::graphs {

/// The only step that reads what `step` wrote to `output`.
std::optional<size_t> sole_reader(const Dataflow& flow, const Array& output, size_t step);

/// sum = term + addend. All three are laid out like the array that was asked about.
struct Addition {
  size_t step;
  Array term;
  Array addend;
  Array sum;
};

/// The addition that made `sum`, which `step` reads.
std::optional<Addition> addition_before(const Dataflow& flow, const Array& sum, size_t step);
/// The addition that alone reads `term`, which `step` wrote, and whose addend that step does not write.
std::optional<Addition> addition_after(const Dataflow& flow, const Array& term, size_t step);

/// The step of the product of two matrices that made `result`, if it overwrote its output and kept its operands' type.
std::optional<size_t> product_before(const Dataflow& flow, const Array& result, size_t step);

/// Null unless the step is a sum without a scale.
const op::Reduce* plain_sum(const Dataflow& flow, size_t step);

/// The sums of the columns of a row-major matrix, in its compute type, as in the gradient of a bias.
struct ColumnSums {
  size_t maker;  ///< The last step that wrote the terms.
  Array terms;
  Array sums;
};

std::optional<ColumnSums> column_sums_at(const Dataflow& flow, size_t step);

/// Whether the pooling takes the maximum of each 2 by 2 pixels of `x`, and leaves none over.
bool halves_by_maximum(const op::PoolGeometry& pool, const Array& x);

}  // namespace tessera::detail::graphs
