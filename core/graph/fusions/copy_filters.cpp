#include "core/graph/fusions/copy_filters.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(CopyFilters)

void CopyFilters::compose(const Composer& parts) const {
  for (const Copy& copy : copies) parts.map(copy.rows, Fn::copy, {copy.filter});
}

}  // namespace op

namespace graphs {

namespace {

std::optional<op::CopyFilters::Copy> filter_gradient_copy(const Dataflow& flow, size_t step) {
  const auto* map = flow.as<op::Map>(step);
  if (map == nullptr || map->fn != Fn::copy || !flow[step].stream.device().is_cuda()) return std::nullopt;
  const Array& source = map->a.array;
  if (flow.as<op::Conv2dWeightGrad>(flow.writer(source, step)) == nullptr || source.dtype() == DType::f64 ||
      source.rank() != 4 || !source.is_channels_last() || map->out.dtype() != DType::f32 || !map->out.is_contiguous()) {
    return std::nullopt;
  }
  return op::CopyFilters::Copy{.filter = source, .rows = map->out};
}

}  // namespace

void batch_filter_copies(Dataflow& flow) {
  op::CopyFilters batch;
  std::optional<size_t> batch_step;
  for (size_t step = 0; step < flow.size(); ++step) {
    const auto copy = filter_gradient_copy(flow, step);
    if (!copy) continue;
    batch.copies.push_back(*copy);
    const bool can_join = batch_step && flow[*batch_step].stream == flow[step].stream;
    const std::optional<size_t> merged = can_join ? flow.merge({*batch_step, step}, batch) : std::nullopt;
    if (!merged) batch.copies = {*copy};
    batch_step = merged.value_or(step);
  }
}

}  // namespace graphs
}  // namespace tessera::detail
