#include "core/graph/fusions/patterns.h"

#include <vector>

namespace tessera::detail::graphs {

std::optional<size_t> sole_reader(const Dataflow& flow, const Array& output, size_t step) {
  const std::vector<size_t> readers = flow.readers(output, step);
  return readers.size() == 1 && readers.front() < flow.size() ? std::optional(readers.front()) : std::nullopt;
}

std::optional<Addition> addition_before(const Dataflow& flow, const Array& sum, size_t step) {
  const std::optional<size_t> maker = flow.writer(sum, step);
  const op::Map* add = flow.plain_map(maker, Fn::add);
  if (add == nullptr || !is_same_memory(add->out, sum)) return std::nullopt;
  return Addition{
      .step = *maker, .term = laid_out_like(add->a.array, sum), .addend = laid_out_like(add->b.array, sum), .sum = sum};
}

std::optional<Addition> addition_after(const Dataflow& flow, const Array& term, size_t step) {
  const std::optional<size_t> reader = sole_reader(flow, term, step);
  const op::Map* add = flow.plain_map(reader, Fn::add);
  if (add == nullptr || !flow.is_unchanged(term, step, *reader)) return std::nullopt;
  const bool comes_first = is_same_memory(add->a.array, term);
  if (!comes_first && !is_same_memory(add->b.array, term)) return std::nullopt;
  const Array& addend = comes_first ? add->b.array : add->a.array;
  bool writes_addend = false;
  flow[step].op.for_each_output([&](const Array& output) { writes_addend |= overlap(output, addend); });
  if (writes_addend) return std::nullopt;
  return Addition{
      .step = *reader, .term = term, .addend = laid_out_like(addend, term), .sum = laid_out_like(add->out, term)};
}

std::optional<size_t> product_before(const Dataflow& flow, const Array& result, size_t step) {
  const std::optional<size_t> maker = flow.writer(result, step);
  const auto* product = flow.as<op::Matmul>(maker);
  const bool fits = product != nullptr && !product->accumulate && product->out.size(0) == 1 &&
                    product->out.dtype() == product->a.dtype() && is_same_memory(product->out, result);
  return fits ? maker : std::nullopt;
}

bool halves_by_maximum(const op::PoolGeometry& pool, const Array& x) {
  return pool.kind == op::PoolGeometry::Kind::max && !pool.adaptive && pool.kernel == Size2(2) &&
         pool.stride == Size2(2) && pool.padding == Size2(0) && x.size(2) % 2 == 0 && x.size(3) % 2 == 0;
}

const op::Reduce* plain_sum(const Dataflow& flow, size_t step) {
  const auto* reduce = flow.as<op::Reduce>(step);
  return reduce != nullptr && reduce->kind == op::Reduce::Kind::sum && reduce->scale == 1 ? reduce : nullptr;
}

std::optional<ColumnSums> column_sums_at(const Dataflow& flow, size_t step) {
  const op::Reduce* sum = plain_sum(flow, step);
  if (sum == nullptr) return std::nullopt;
  const Array& terms = sum->x;
  const std::optional<size_t> maker = flow.writer(terms, step);
  if (!maker || terms.rank() != 2 || !terms.is_contiguous() || sum->out.shape() != Shape{1, terms.size(1)} ||
      sum->out.dtype() != compute_type(terms.dtype())) {
    return std::nullopt;
  }
  return ColumnSums{.maker = *maker, .terms = terms, .sums = sum->out.select(0, 0)};
}

}  // namespace tessera::detail::graphs
