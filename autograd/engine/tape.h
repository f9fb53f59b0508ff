#pragma once

#include <string_view>
#include <vector>

#include "autograd/engine/node.h"

// How an operation joins the gradient graph.
namespace tessera::detail {

/// Whether an operation on `tensor` would now be recorded. False for an undefined one.
bool tracks(const Tensor& tensor);

/// How tensor parallelism has sharded a result that is computed from `inputs`.
ActivationSharding sharding_of_result(const std::vector<Tensor>& inputs);
/// Where the tensor's gradient goes.
Edge gradient_edge(const Tensor& tensor);

/// `value` if `needed`, else nothing: for saving only what backward will use.
inline Array keep_if(bool needed, const Array& value) { return needed ? value : Array(); }

/// Wraps an operation's result, and records `backward` if any input tracks gradients. Inputs and saved arrays may be
/// undefined. `backward` must not capture arrays or tensors that the forward pass made: it gets them by `saved`.
/// It refers to the entries of both lists by name; see Position.
Tensor record(std::string_view name, const std::vector<Tensor>& inputs, Array output, const std::vector<Array>& saved,
              BackwardFunction backward);
std::vector<Tensor> record_many(std::string_view name, const std::vector<Tensor>& inputs, std::vector<Array> outputs,
                                const std::vector<Array>& saved, BackwardFunction backward);

/// The same for results that share the input's storage.
Tensor record_view(std::string_view name, const Tensor& input, Array view, BackwardFunction backward);
std::vector<Tensor> record_views(std::string_view name, const Tensor& input, std::vector<Array> views,
                                 BackwardFunction backward);

}  // namespace tessera::detail
