#include "autograd/engine/tape.h"

#include <algorithm>

#include "autograd/engine/anomaly.h"
#include "autograd/engine/sequence_split.h"
#include "autograd/engine/view_history.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"

namespace tessera::detail {
namespace {

std::shared_ptr<Node> accumulator_of(const std::shared_ptr<TensorImpl>& impl) {
  LeafState& leaf = *impl->leaf;
  const std::lock_guard lock(leaf.mutex);
  std::shared_ptr<Node> node = leaf.accumulator.lock();
  if (node == nullptr) {
    node = Node::create("accumulate");
    node->leaf = impl;
    node->outputs.push_back({impl->value.shape(), compute_type(impl->value.dtype()), impl->value.device()});
    leaf.accumulator = node;
  }
  return node;
}

void check_outputs(std::string_view name, const std::vector<Tensor>& inputs, const std::vector<Array>& outputs) {
  std::vector<Array> sources(inputs.size());
  std::transform(inputs.begin(), inputs.end(), sources.begin(), array_or_none);
  for (const Array& output : outputs) check_forward(name, output, sources);
}

}  // namespace

bool tracks(const Tensor& tensor) { return context().grad_enabled && tensor.defined() && tensor.requires_grad(); }

ActivationSharding sharding_of_result(const std::vector<Tensor>& inputs) {
  ActivationSharding sharding;
  for (const Tensor& input : inputs) {
    if (input.defined()) sharding.inherit(sharding_of(*TensorAccess::pointer(input)));
  }
  return sharding;
}

Edge gradient_edge(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto& impl = TensorAccess::pointer(tensor);
  if (is_stale_view(*impl)) derive_history_from_base(*impl);
  return impl->requires_grad ? Edge{accumulator_of(impl)} : impl->history;
}

std::vector<Tensor> record_many(std::string_view name, const std::vector<Tensor>& inputs, std::vector<Array> outputs,
                                const std::vector<Array>& saved, BackwardFunction backward) {
  // An operation on an empty batch may have launched nothing, and its rank must still take part in the all-gather.
  for (const Tensor& input : inputs) {
    if (input.defined()) TensorAccess::pointer(input)->value.storage()->supply();
  }
  const Context& rank = context();
  if (rank.detect_anomalies) check_outputs(name, inputs, outputs);
  if (rank.save_interceptor != nullptr) {
    for (const Tensor& input : inputs) {
      const auto& impl = TensorAccess::pointer(input);
      if (impl != nullptr && impl->leaf != nullptr && impl->leaf->is_parameter) {
        rank.save_interceptor->on_parameter_read(impl);
      }
    }
  }

  const ActivationSharding sharding = sharding_of_result(inputs);

  std::shared_ptr<Node> node;
  if (std::any_of(inputs.begin(), inputs.end(), tracks)) {
    node = Node::create(std::string(name));
    node->call = rank.module_call;
    node->backward = std::move(backward);
    node->inputs.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      const Edge& edge = node->inputs.emplace_back(gradient_edge(input));
      if (edge.node != nullptr) node->depth = std::max(node->depth, edge.node->depth + 1);
    }
    node->saved.reserve(saved.size());
    for (const Array& value : saved) node->saved.push_back(save(value));
  }

  std::vector<Tensor> results;
  results.reserve(outputs.size());
  for (Array& output : outputs) {
    const bool differentiable = node != nullptr && is_floating_point(output.dtype());
    if (node != nullptr) node->outputs.push_back({output.shape(), output.dtype(), output.device()});
    results.push_back(wrap(std::move(output)));
    impl_of(results.back()).sharding = sharding;
    if (differentiable) impl_of(results.back()).history = {node, results.size() - 1};
  }
  return results;
}

Tensor record(std::string_view name, const std::vector<Tensor>& inputs, Array output, const std::vector<Array>& saved,
              BackwardFunction backward) {
  std::vector<Array> outputs;
  outputs.push_back(std::move(output));
  return std::move(record_many(name, inputs, std::move(outputs), saved, std::move(backward))[0]);
}

std::vector<Tensor> record_views(std::string_view name, const Tensor& input, std::vector<Array> views,
                                 BackwardFunction backward) {
  // Chunks may each be computed alone and joined again, so only a view that picks tokens is checked.
  if (TokenChecker* checker = sequence_split().checker; checker != nullptr && (views.size() == 1 || name == "unbind")) {
    for (const Array& view : views) checker->check_view(name, impl_of(input).value, view);
  }
  const ScopedValue computes_nothing(context().detect_anomalies, false);
  std::vector<Tensor> results = record_many(name, {input}, std::move(views), {}, std::move(backward));
  // A view taken without gradients of a tensor that has them is as good as detached.
  if (!tracks(input) && input.requires_grad()) return results;
  const auto& source = TensorAccess::pointer(input);
  for (const Tensor& result : results) {
    TensorImpl& view = impl_of(result);
    view.base = source->base != nullptr ? source->base : source;
    view.edits = view.base->edits;
  }
  return results;
}

Tensor record_view(std::string_view name, const Tensor& input, Array view, BackwardFunction backward) {
  return std::move(record_views(name, input, {std::move(view)}, std::move(backward))[0]);
}

}  // namespace tessera::detail
