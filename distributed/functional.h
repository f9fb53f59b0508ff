#pragma once

#include <cstdint>
#include <vector>

#include "process_group.h"

// Differentiable collectives, like those of `torch.distributed.nn.functional`. They return new tensors, take any
// strides, and have derivatives of any order. Every rank passes tensors of one dtype and, except to
// `all_to_all_single`, of one shape. They require gradients on all ranks or on none. Every rank must then run backward
// through the result, because that communicates too. The gradients are those of the sum of the ranks' losses.
namespace tessera::dist {

/// Returns the ranks' tensors reduced elementwise. Only `sum` and `avg` are differentiable.
Tensor all_reduce(const Tensor& tensor, ReduceOp op, const ProcessGroup& group);
/// Returns the sum of the ranks' tensors.
Tensor all_reduce(const Tensor& tensor, const ProcessGroup& group);

/// Returns each rank's tensor, in rank order.
std::vector<Tensor> all_gather(const Tensor& tensor, const ProcessGroup& group);

/// Takes a tensor for each rank. Rank i gets the reduction of every rank's `inputs[i]`.
Tensor reduce_scatter(const std::vector<Tensor>& inputs, ReduceOp op, const ProcessGroup& group);
/// The same, with a sum.
Tensor reduce_scatter(const std::vector<Tensor>& inputs, const ProcessGroup& group);

/// Takes a tensor for each rank. `inputs[i]` goes to rank i, and result i comes from it.
std::vector<Tensor> all_to_all(const std::vector<Tensor>& inputs, const ProcessGroup& group);

/// Sends `input_split_sizes[i]` rows of `input` to rank i, and returns the rows that it receives, of which
/// `output_split_sizes[i]` come from rank i. Sizes may be 0. Two empty lists mean equal slices.
Tensor all_to_all_single(const Tensor& input, const std::vector<int64_t>& output_split_sizes,
                         const std::vector<int64_t>& input_split_sizes, const ProcessGroup& group);

}  // namespace tessera::dist
