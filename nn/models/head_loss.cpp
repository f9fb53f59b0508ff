#include "nn/models/head_loss.h"

#include <algorithm>

#include "autograd/engine/sequence_split.h"
#include "autograd/engine/tensor_impl.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/linear_loss.h"
#include "autograd/recompute.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "nn/lora.h"

namespace tessera::detail {
namespace {

/// A head with an adapter gives its logits only when it is called, so it is called on a few tokens of each sample at a
/// time, and again in backward. The chunks are fixed parts of the whole sequence, so that its dropout is the same on
/// every layout. A context rank therefore has no tokens in some of them.
Tensor loss_by_calls(nn::Linear& head, const Tensor& hidden, const Tensor& labels) {
  constexpr int64_t calls = 16;
  const ScopedValue unchecked(sequence_split().checker, nullptr);
  const int64_t tokens = hidden.size(1);
  const SequenceSplit own =
      sequence_split().is_split(tokens) ? sequence_split() : SequenceSplit{.count = tokens, .whole = tokens};
  const int64_t chunk_size = (own.whole + calls - 1) / calls;
  std::vector<SequenceSplit> chunks;
  std::vector<int64_t> sizes;
  for (int64_t start = 0; start < own.whole; start += chunk_size) {
    SequenceSplit& chunk = chunks.emplace_back(own);
    chunk.whole = std::min(chunk_size, own.whole - start);
    chunk.first = std::clamp<int64_t>(own.first - start, 0, chunk.whole);
    chunk.count = std::clamp<int64_t>(own.first + own.count - start, 0, chunk.whole) - chunk.first;
    sizes.push_back(chunk.count);
  }

  const std::vector<Tensor> parts = hidden.split_with_sizes(sizes, 1);
  const std::vector<Tensor> part_labels = labels.split_with_sizes(sizes, 1);
  Tensor total;
  for (size_t index = 0; index < parts.size(); ++index) {
    const auto loss = [&head, chunk = chunks[index], target = part_labels[index].flatten()](const Tensor& part) {
      const ScopedValue in_chunk(sequence_split(), chunk);
      const Tensor logits = head(part);
      if (sharding_of(impl_of(logits)).tensor_rank) {
        fail<InputError>(
            "CausalLM: '{}' has an adapter, so the loss needs all its logits; set gather_output in the plan",
            head.path());
      }
      return cross_entropy(logits.flatten(0, 1), target, {.reduction = Reduction::sum});
    };
    const Tensor term = recompute(loss, parts[index]);
    total = total.defined() ? total + term : term;
  }
  return total;
}

}  // namespace

Tensor summed_head_loss(nn::Linear& head, const Tensor& hidden, const Tensor& labels) {
  if (nn::has_lora(head)) return loss_by_calls(head, hidden, labels);
  const auto fused = [&head](const std::vector<Tensor>& inputs) {
    return std::vector{linear_cross_entropy(inputs.at(0), head.weight, inputs.at(1),
                                            {.linear_bias = head.bias, .reduction = Reduction::sum})};
  };
  Tensor sum = ModuleCallGuard(head).run_with_hooks({hidden, labels}, fused).at(0);
  if (sum.dim() != 0) {
    fail("CausalLM: a hook on '{}' gave {} where the loss is needed; a plan must split the head by vocabulary()",
         head.path(), sum.shape());
  }
  return sum;
}

}  // namespace tessera::detail
