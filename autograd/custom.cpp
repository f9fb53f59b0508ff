#include "autograd/custom.h"

#include <algorithm>

#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "core/array/array_ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/ops/host.h"

namespace tessera {

using namespace detail;

namespace {

using UserBackward = std::function<std::vector<Tensor>(FunctionContext&, const std::vector<Tensor>&)>;

struct CustomBackward {
  std::string name;
  std::vector<bool> needs_grad;
  std::vector<Shape> input_shapes;
  std::vector<ActivationSharding> saved_shardings;
  size_t output_count;
  UserBackward function;

  void operator()(Backward& pass) const {
    std::vector<Tensor> saved(saved_shardings.size());
    for (size_t index = 0; index < saved.size(); ++index) {
      saved[index] = wrap(pass.saved(index));
      if (saved[index].defined()) impl_of(saved[index]).sharding = saved_shardings[index];
    }
    FunctionContext function_context(needs_grad);
    function_context.save_for_backward(std::move(saved));

    std::vector<Tensor> grads(output_count);
    for (size_t index = 0; index < output_count; ++index) {
      const Node::Output& output = pass.output(index);
      const Array& grad = pass.grad(index);
      grads[index] = wrap(grad.defined() ? grad : full_array(output.shape, 0, output.dtype, output.device));
    }

    const std::vector<Tensor> results = function(function_context, grads);
    if (results.size() != needs_grad.size()) {
      fail("{}: backward returned {} gradients for {} inputs", name, results.size(), needs_grad.size());
    }
    for (size_t input = 0; input < results.size(); ++input) {
      if (!needs_grad[input] || !results[input].defined()) continue;
      if (results[input].shape() != input_shapes[input]) {
        fail("{}: backward returned shape {} for input {}, which has shape {}", name, results[input].shape(), input,
             input_shapes[input]);
      }
      pass.set(input, array_of(results[input]));
    }
  }
};

std::vector<Array> contiguous_arrays(const std::string& name, const std::vector<Tensor>& tensors) {
  std::vector<Array> arrays;
  for (const Tensor& tensor : tensors) {
    arrays.push_back(array_of(tensor, name));
    if (!tensor.is_contiguous()) {
      fail("{}: a tensor of shape {} has strides {}; a custom kernel takes contiguous() ones", name, tensor.shape(),
           tensor.strides());
    }
  }
  return arrays;
}

}  // namespace

std::vector<Tensor> custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                              const std::function<std::vector<Tensor>(FunctionContext&)>& forward,
                              UserBackward backward) {
  CustomBackward node{.name = name, .function = std::move(backward)};
  for (const Tensor& input : inputs) {
    node.needs_grad.push_back(tracks(input));
    node.input_shapes.push_back(input.defined() ? input.shape() : Shape());
  }

  FunctionContext function_context(node.needs_grad);
  std::vector<Array> outputs;
  std::vector<ActivationSharding> output_shardings;
  {
    const NoGradGuard no_grad;
    for (const Tensor& output : forward(function_context)) {
      // The result gets a history of its own, so an edit of it must not reach an input.
      const Array& value = array_of(output, name);
      const bool is_alias = std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) {
        return array_or_none(input).storage() == value.storage();
      });
      outputs.push_back(is_alias ? clone(value) : value);
      output_shardings.push_back(sharding_of(impl_of(output)));
    }
  }
  std::vector<Array> saved;
  for (const Tensor& tensor : function_context.saved_tensors()) {
    saved.push_back(array_or_none(tensor));
    node.saved_shardings.push_back(tensor.defined() ? sharding_of(impl_of(tensor)) : ActivationSharding());
  }
  node.output_count = outputs.size();
  std::vector<Tensor> results = record_many(name, inputs, std::move(outputs), saved, std::move(node));
  // `forward` can make a shard from whole inputs, by calling a sharded layer.
  for (size_t index = 0; index < results.size(); ++index) {
    ActivationSharding& sharding = impl_of(results[index]).sharding;
    output_shardings[index].inherit(sharding);
    sharding = output_shardings[index];
  }
  return results;
}

Tensor custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                 const std::function<Tensor(FunctionContext&)>& forward,
                 std::function<std::vector<Tensor>(FunctionContext&, const Tensor&)> backward) {
  return custom_op(
      name, inputs, [&](FunctionContext& saver) { return std::vector{forward(saver)}; },
      [backward = std::move(backward)](FunctionContext& saver, const std::vector<Tensor>& grads) {
        return backward(saver, grads[0]);
      })[0];
}

void custom_launch(const std::string& name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                   std::function<void(const KernelArguments&)> kernel) {
  if (std::any_of(outputs.begin(), outputs.end(), tracks)) {
    fail("{}: an output requires gradients; write to a new tensor inside custom_op, or use a NoGradGuard", name);
  }
  for (const Tensor& output : outputs) note_edit(TensorAccess::pointer(output));
  auto run = [kernel = std::move(kernel)](const op::Custom& custom, const Launch& work) {
    KernelArguments arguments{.device = work.stream.device(), .stream = work.stream.native_handle()};
    for (const Array& array : custom.inputs) arguments.inputs.push_back(array.data());
    for (const Array& array : custom.outputs) arguments.outputs.push_back(array.data());
    kernel(arguments);
  };
  launch(op::Custom{.name = name,
                    .function = std::move(run),
                    .inputs = contiguous_arrays(name, inputs),
                    .outputs = contiguous_arrays(name, outputs)});
}

}  // namespace tessera
