#include "distributed/functional.h"

#include <fmt/ranges.h>

#include <limits>
#include <string_view>
#include <utility>

#include "autograd/engine/tape.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/join.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"

namespace tessera::dist {
namespace {

using detail::Array;
using detail::array_of;
using detail::wrap;

/// Each collective is linear, and its transpose is a collective too.
template <class Transpose>
Tensor record_collective(std::string_view name, const Tensor& input, Array output, const Transpose& transpose) {
  Tensor result = detail::record(name, {input}, std::move(output), {},
                                 [transpose](detail::Backward& pass) { pass.set(transpose(pass.grad_tensor())); });
  if (const auto& node = detail::impl_of(result).history.node) node->is_collective = true;
  return result;
}

Array result_like(const Tensor& input, const Shape& shape) {
  return Array::empty(shape, input.dtype(), input.device());
}
Tensor message_of(const Tensor& input) { return wrap(detail::contiguous(array_of(input))); }

void require_differentiable(std::string_view name, const Tensor& input, ReduceOp op) {
  if (op == ReduceOp::sum || op == ReduceOp::avg || !detail::tracks(input)) return;
  detail::fail(
      "{}: max and min are not differentiable; detach() the {} tensor, or all_gather it and reduce the results", name,
      input.shape());
}

/// The tensors as one, with the rank in dimension 0.
Tensor stacked_by_rank(std::string_view name, const std::vector<Tensor>& inputs, const ProcessGroup& group) {
  if (std::ssize(inputs) != group.size()) {
    detail::fail("{}: there are {} tensors for {} ranks; give one for each", name, inputs.size(), group.size());
  }
  for (const Tensor& input : inputs) {
    const Shape& shape = array_of(input, name).shape();
    if (shape == inputs[0].shape()) continue;
    detail::fail("{}: the tensors have shapes {} and {}; pad them to one shape", name, inputs[0].shape(), shape);
  }
  return stack(inputs);
}

Tensor scatter_stacked(const Tensor& whole, ReduceOp op, const ProcessGroup& group);

Tensor gather_stacked(const Tensor& part, const ProcessGroup& group) {
  const Array whole = result_like(part, detail::with_inserted(part.shape(), 0, group.size()));
  group.all_gather(wrap(whole), message_of(part));
  return record_collective("all_gather", part, whole,
                           [group](const Tensor& grad) { return scatter_stacked(grad, ReduceOp::sum, group); });
}

Tensor scatter_stacked(const Tensor& whole, ReduceOp op, const ProcessGroup& group) {
  const Array part = result_like(whole, detail::with_erased(whole.shape(), 0));
  group.reduce_scatter(wrap(part), message_of(whole), op);
  return record_collective("reduce_scatter", whole, part, [op, group](const Tensor& grad) {
    return gather_stacked(op == ReduceOp::avg ? grad / group.size() : grad, group);
  });
}

Tensor exchange_stacked(const Tensor& sent, const ProcessGroup& group) {
  const Array received = result_like(sent, sent.shape());
  group.all_to_all(wrap(received), message_of(sent));
  return record_collective("all_to_all", sent, received,
                           [group](const Tensor& grad) { return exchange_stacked(grad, group); });
}

/// The number of rows that an all-to-all with these sizes gives this rank.
int64_t received_rows(const Shape& shape, const std::vector<int64_t>& output_sizes,
                      const std::vector<int64_t>& input_sizes) {
  if (shape.empty()) detail::fail("all_to_all_single: the input is a scalar; it needs a dimension 0 to split");
  if (output_sizes.empty() != input_sizes.empty()) {
    detail::fail("all_to_all_single: there are {} output_split_sizes and {} input_split_sizes; give both or neither",
                 output_sizes.size(), input_sizes.size());
  }
  int64_t rows = output_sizes.empty() ? shape[0] : 0;
  for (const int64_t size : output_sizes) {
    if (size < 0 || size > std::numeric_limits<int64_t>::max() - rows) {
      detail::fail("all_to_all_single: output_split_sizes is [{}]; each must be a number of rows",
                   fmt::to_string(fmt::join(output_sizes, ", ")));
    }
    rows += size;
  }
  return rows;
}

}  // namespace

Tensor all_reduce(const Tensor& tensor, ReduceOp op, const ProcessGroup& group) {
  const Array& values = array_of(tensor, "all_reduce");
  require_differentiable("all_reduce", tensor, op);
  const Array reduced = result_like(tensor, values.shape());
  detail::copy_into(reduced, values);
  group.all_reduce(wrap(reduced), op);
  return record_collective("all_reduce", tensor, reduced,
                           [op, group](const Tensor& grad) { return all_reduce(grad, op, group); });
}

Tensor all_reduce(const Tensor& tensor, const ProcessGroup& group) { return all_reduce(tensor, ReduceOp::sum, group); }

std::vector<Tensor> all_gather(const Tensor& tensor, const ProcessGroup& group) {
  detail::impl_of(tensor, "all_gather");
  return gather_stacked(tensor, group).unbind();
}

Tensor reduce_scatter(const std::vector<Tensor>& inputs, ReduceOp op, const ProcessGroup& group) {
  const Tensor whole = stacked_by_rank("reduce_scatter", inputs, group);
  require_differentiable("reduce_scatter", whole, op);
  return scatter_stacked(whole, op, group);
}

Tensor reduce_scatter(const std::vector<Tensor>& inputs, const ProcessGroup& group) {
  return reduce_scatter(inputs, ReduceOp::sum, group);
}

std::vector<Tensor> all_to_all(const std::vector<Tensor>& inputs, const ProcessGroup& group) {
  return exchange_stacked(stacked_by_rank("all_to_all", inputs, group), group).unbind();
}

Tensor all_to_all_single(const Tensor& input, const std::vector<int64_t>& output_split_sizes,
                         const std::vector<int64_t>& input_split_sizes, const ProcessGroup& group) {
  const Shape shape = array_of(input, "all_to_all_single").shape();
  const int64_t rows = received_rows(shape, output_split_sizes, input_split_sizes);
  const Array received = result_like(input, detail::with_size(shape, 0, rows));
  group.all_to_all_single(wrap(received), message_of(input), output_split_sizes, input_split_sizes);
  return record_collective("all_to_all_single", input, received,
                           [sent = input_split_sizes, arrived = output_split_sizes, group](const Tensor& grad) {
                             return all_to_all_single(grad, sent, arrived, group);
                           });
}

}  // namespace tessera::dist
