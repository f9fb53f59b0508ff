#include "nn/experts/dispatch.h"

#include <vector>

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"
#include "core/graph/eager_step.h"

namespace tessera::detail {
namespace {

/// `x[index]`, where `readers` [rows of x, n] lists the n rows of the result that read each row of x.
Tensor take_rows(const Tensor& x, const Tensor& index, const Tensor& readers) {
  return record("take_rows", {x}, array_of(x.detach().index_select(0, index)), {array_of(readers)}, [](Backward& pass) {
    const Tensor places = wrap(pass.saved());
    const Tensor grads = pass.grad_tensor().index_select(0, places.flatten());
    pass.set(places.size(1) == 1 ? grads : grads.unflatten(0, places.shape()).sum(1));
  });
}

std::vector<int64_t> rows_per_expert(const Tensor& choices, int64_t experts) {
  std::vector<int64_t> counts(experts, choices.numel() / experts);
  if (choices.device().is_meta()) {
    for (int64_t expert = 0; expert < choices.numel() % experts; ++expert) ++counts[expert];
    return counts;
  }
  const Tensor totals = zeros({experts}, choices.options()).scatter_add(0, choices, ones_like(choices));
  read_into(counts.data(), DType::i64, array_of(totals));
  return counts;
}

}  // namespace

void keep_step_eager() {
  graphs::run_step_eagerly("a mixture of experts", "its shapes depend on the routing; the step runs eagerly");
}

Dispatch::Dispatch(const Tensor& chosen, int64_t experts) : tokens_(chosen.size(0)), k_(chosen.size(1)) {
  keep_step_eager();
  const Tensor choices = chosen.flatten();
  choice_of_row_ = choices.argsort();
  row_of_choice_ =
      zeros_like(choices).scatter_add(0, choice_of_row_, arange(choices.numel(), {.device = choices.device()}));
  counts_ = from_vector(rows_per_expert(choices, experts), {experts}, {.device = Device::cpu()});
}

Tensor Dispatch::to_experts(const Tensor& tokens) const {
  return take_rows(tokens, floor_divide(choice_of_row_, k_), row_of_choice_.view({tokens_, k_}));
}

Tensor Dispatch::to_tokens(const Tensor& rows) const {
  return take_rows(rows, row_of_choice_, choice_of_row_.unsqueeze(1)).unflatten(0, {tokens_, k_});
}

}  // namespace tessera::detail
