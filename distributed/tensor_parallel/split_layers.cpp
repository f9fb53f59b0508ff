#include "distributed/tensor_parallel/split_layers.h"

#include <tuple>

#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "distributed/tensor_parallel/exchange.h"
#include "distributed/tensor_parallel/split_adapter.h"
#include "distributed/vocabulary_loss.h"

namespace tessera::detail {

struct SiblingInputs {
  /// The input of a column layer, as its product needs it.
  struct Input {
    Tensor whole{};  ///< Its gradient is partial.
    /// Set if the tokens were gathered. It makes the operation that gave a result keep only this rank's for backward.
    std::function<void(const Tensor& result)> keep_part{};
  };

  /// The tensor, its version, whether it gets a gradient, the product's dtype, and the running recomputation.
  using Key = std::tuple<const TensorImpl*, uint64_t, bool, DType, const SaveInterceptor*>;

  bool is_open = false;
  // Of the latest call of a column layer.
  Tensor source{};
  Key key{};
  Input input{};
};

namespace {

using Tensors = std::vector<Tensor>;
using ColumnInput = SiblingInputs::Input;

ActivationSharding by_feature(const dist::ProcessGroup& group) { return {.tensor_rank = group.rank()}; }
ActivationSharding by_token(const dist::ProcessGroup& group, int64_t tokens) {
  return {.tensor_rank = group.rank(), .sequence_length = tokens};
}
bool is_sharded_by_token(const Tensor& tensor) { return sharding_of(tensor).sequence_length.has_value(); }

const Tensor& first_of(const Tensors& tensors, const std::string& path) {
  if (tensors.empty() || !tensors[0].defined()) fail("tensor parallelism: '{}' must take and return a tensor", path);
  return tensors[0];
}

int token_dim_of(const Tensor& tensor, int64_t dim, const std::string& path) {
  const int64_t wrapped = dim < 0 ? dim + tensor.dim() : dim;
  if (wrapped < 0 || wrapped >= tensor.dim() - 1) {
    fail("sequence parallelism: '{}' has a tensor of shape {}; it needs tokens in dimension {}, and features after",
         path, tensor.shape(), dim);
  }
  return static_cast<int>(wrapped);
}

/// The length of the whole sequence that `part` belongs to.
int64_t token_count(const Tensor& part, const std::string& path) {
  const std::optional<int64_t> tokens = sharding_of(part).sequence_length;
  if (!tokens) {
    fail(
        "sequence parallelism: '{}' has a tensor of shape {} that is not sharded by token; the modules of a sequence "
        "rule must run in order, each on the result of the one before",
        path, part.shape());
  }
  return *tokens;
}

/// How the sequence that `part` belongs to is sharded along `dim`.
Partition tokens_of(const Tensor& part, int dim, const std::string& path, const dist::ProcessGroup& group) {
  Partition tokens = Partition::balanced(token_count(part, path), group.size());
  if (part.size(dim) != tokens.length(group.rank())) {
    fail("sequence parallelism: '{}' has a tensor of shape {}; dimension {} must hold this rank's {} of the {} tokens",
         path, part.shape(), dim, tokens.length(group.rank()), tokens.size());
  }
  return tokens;
}

/// The input in the dtype of the product, so that under autocast 16 bits travel.
Tensor input_of(const SplitLayer& layer, const Tensors& inputs) {
  const Tensor& x = first_of(inputs, layer.path);
  if (!layer.token_dim && is_sharded_by_token(x)) {
    fail("sequence parallelism: '{}' got an input that is sharded by token; include it in the plan's sequence rule",
         layer.path);
  }
  return x.to(product_type("linear", {x, layer.weight, layer.bias}));
}

Tensor matrix_of(const SplitLayer& layer) { return layer.transposed ? layer.weight.t() : layer.weight; }

ColumnInput gather_input(const SplitLayer& layer, const Tensor& x) {
  if (!layer.token_dim) return {.whole = sum_gradient(x, layer.group)};
  if (!is_sharded_by_token(x)) return {.whole = x};
  const int dim = token_dim_of(x, *layer.token_dim, layer.path);
  const Partition tokens = tokens_of(x, dim, layer.path, layer.group);
  const Tensor whole = gather_parts(x, dim, tokens, layer.group, Gradient::partial);
  return {whole, [whole, x, dim, tokens, group = layer.group, again = std::make_shared<Array>()](const Tensor& result) {
            save_part_only(result, whole, x, dim, tokens, group, again);
          }};
}

ColumnInput column_input(const SplitLayer& layer, const Tensors& inputs) {
  SiblingInputs* siblings = layer.siblings.get();
  if (siblings == nullptr || !siblings->is_open) return gather_input(layer, input_of(layer, inputs));
  const Tensor& x = first_of(inputs, layer.path);
  // Ranks must agree on what is shared. On one with under two tokens, an edit or `contiguous` may do nothing.
  if (is_sharded_by_token(x) && token_count(x, layer.path) < int64_t{2} * layer.group.size()) {
    return gather_input(layer, input_of(layer, inputs));
  }
  const SiblingInputs::Key key{&impl_of(x), array_of(x).storage()->version(), tracks(x),
                               product_type("linear", {x, layer.weight, layer.bias}), context().save_interceptor};
  if (!siblings->source.defined() || key != siblings->key) {
    *siblings = {true, x, key, gather_input(layer, input_of(layer, inputs))};
  }
  return siblings->input;
}

Tensor column_product(const SplitLayer& layer, const Tensors& inputs) {
  const ColumnInput input = column_input(layer, inputs);
  const Tensor result = linear(input.whole, matrix_of(layer), layer.bias);
  if (input.keep_part) input.keep_part(result);
  return add_column_adapter(layer, result, input.whole, input.keep_part);
}

Tensor row_input(const SplitLayer& layer, const Tensor& x) {
  if (x.dim() == 0 || x.size(-1) != layer.partition.size()) return x;
  if (layer.token_dim) {
    fail("sequence parallelism: the row layer '{}' got all of its {} inputs; split the layer before it by column",
         layer.path, x.size(-1));
  }
  return take_part(x, static_cast<int>(x.dim()) - 1, layer.partition, layer.group);
}

/// The sum of the ranks' terms, and of the bias.
Tensor row_output(const SplitLayer& layer, const Tensor& term) {
  if (!layer.token_dim) return sum_terms(term, layer.bias, layer.group);
  const int dim = token_dim_of(term, *layer.token_dim, layer.path);
  const Partition tokens = Partition::balanced(term.size(dim), layer.group.size());
  return with_sharding(sum_terms_to_part(term, layer.bias, dim, tokens, layer.group),
                       by_token(layer.group, tokens.size()));
}

}  // namespace

std::shared_ptr<SiblingInputs> make_sibling_inputs() { return std::make_shared<SiblingInputs>(); }

nn::ForwardPreHook open_sharing(std::shared_ptr<SiblingInputs> siblings) {
  return [siblings = std::move(siblings)](nn::ModuleBase&, const Tensors&) { *siblings = {.is_open = true}; };
}

nn::ForwardHook close_sharing(std::shared_ptr<SiblingInputs> siblings) {
  return [siblings = std::move(siblings)](nn::ModuleBase&, const Tensors&, const Tensors&) { *siblings = {}; };
}

nn::AroundHook column_forward(SplitLayer layer, bool gather_output) {
  return [layer = std::move(layer), gather_output](const Tensors& inputs, const TensorFunction& /*forward*/) {
    Tensor part = column_product(layer, inputs);
    const int last = static_cast<int>(part.dim()) - 1;
    if (const int64_t own = layer.partition.length(layer.group.rank()); own < part.size(last)) {
      part = part.narrow(last, 0, own);
    }
    return Tensors{gather_output ? gather_parts(part, last, layer.partition, layer.group, Gradient::whole)
                                 : with_sharding(part, by_feature(layer.group))};
  };
}

nn::AroundHook row_forward(SplitLayer layer) {
  return [layer = std::move(layer)](const Tensors& inputs, const TensorFunction& /*forward*/) {
    const Tensor part = row_input(layer, input_of(layer, inputs));
    return Tensors{row_output(layer, add_row_adapter(layer, linear(part, matrix_of(layer)), part))};
  };
}

nn::AroundHook experts_forward(SplitLayer layer) {
  return [layer = std::move(layer)](const Tensors& inputs, const TensorFunction& forward) {
    return Tensors{row_output(layer, forward({gather_input(layer, input_of(layer, inputs)).whole}).at(0))};
  };
}

nn::AroundHook head_forward(SplitLayer layer, bool gather_output) {
  nn::AroundHook logits = column_forward(layer, gather_output);
  return [layer = std::move(layer), logits = std::move(logits)](const Tensors& inputs, const TensorFunction& forward) {
    if (inputs.size() != 2) return logits(inputs, forward);
    return Tensors{dist::vocabulary_linear_cross_entropy(input_of(layer, inputs), layer.weight, inputs[1],
                                                         layer.partition.size(), layer.group,
                                                         {.linear_bias = layer.bias, .reduction = Reduction::sum})};
  };
}

nn::AroundHook embedding_forward(SplitLayer layer, std::optional<int64_t> padding_idx) {
  std::optional<int64_t> own_padding;
  if (padding_idx) {
    const int rank = layer.group.rank();
    const int64_t row = *padding_idx + (*padding_idx < 0 ? layer.partition.size() : 0) - layer.partition.start(rank);
    if (row >= 0 && row < layer.partition.length(rank)) own_padding = row;
  }
  return [layer = std::move(layer), own_padding](const Tensors& inputs, const TensorFunction& /*forward*/) {
    const Tensor indices = wrap(index_array("embedding", first_of(inputs, layer.path)));
    const LocalIndices local = local_indices("embedding: index", indices, layer.partition, layer.group.rank());
    const Tensor term = where(local.is_here.unsqueeze(-1), embedding(local.index, layer.weight, own_padding), 0);
    return Tensors{sum_terms(term, {}, layer.group)};
  };
}

nn::ForwardPreHook enter_sequence(SequenceModule module, bool is_first) {
  return [module = std::move(module), is_first](nn::ModuleBase& /*module*/, Tensors& inputs) {
    const Tensor x = first_of(inputs, module.path);
    if (is_first && !is_sharded_by_token(x)) {
      const int dim = token_dim_of(x, module.token_dim, module.path);
      const Partition tokens = Partition::balanced(x.size(dim), module.group.size());
      inputs[0] = with_sharding(take_part(x, dim, tokens, module.group), by_token(module.group, tokens.size()));
    } else {
      token_count(x, module.path);
    }
    for (Tensor& input : inputs) {
      if (input.defined() && !sharding_of(input).tensor_rank) input = sum_gradient(input, module.group);
    }
  };
}

nn::ForwardHook leave_sequence(SequenceModule module) {
  return [module = std::move(module)](nn::ModuleBase& /*module*/, const Tensors& /*inputs*/, Tensors& outputs) {
    const Tensor part = first_of(outputs, module.path);
    const int dim = token_dim_of(part, module.token_dim, module.path);
    outputs[0] =
        gather_parts(part, dim, tokens_of(part, dim, module.path, module.group), module.group, Gradient::whole);
  };
}

nn::ForwardPreHook require_whole_inputs(std::string path) {
  return [path = std::move(path)](nn::ModuleBase& /*module*/, const Tensors& inputs) {
    for (const Tensor& input : inputs) {
      if (!input.defined() || !sharding_of(input).tensor_rank) continue;
      fail("tensor parallelism: '{}' is not in the plan, but got one rank's part {} of an activation; {}", path,
           input.shape(),
           is_sharded_by_token(input)
               ? "include it in the sequence rule"
               : "split it by row, gather the column layer's output, or mark it with sum_gradients()");
    }
  };
}

}  // namespace tessera::detail
