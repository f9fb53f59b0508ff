#include "distributed/expert_parallel/distribute_experts.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <string>
#include <utility>

#include "autograd/engine/tape.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "distributed/expert_parallel/token_exchange.h"
#include "distributed/tensor_parallel/partition.h"
#include "nn/mixture_of_experts.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

std::vector<nn::Experts*> expert_layers(const nn::ModuleBase& model) {
  std::vector<nn::Experts*> layers;
  for (const auto& [path, module] : model.named_modules()) {
    if (auto* experts = dynamic_cast<nn::Experts*>(module)) layers.push_back(experts);
  }
  return layers;
}

void require_splittable(const nn::ModuleBase& model, const std::vector<nn::Experts*>& layers, int ranks) {
  if (layers.empty()) {
    fail<InputError>("parallelize: {} has no mixture-of-experts layer for {} expert ranks to share; use 1 expert rank",
                     class_name(model), ranks);
  }
  for (const nn::Experts* experts : layers) {
    if (experts->size() % ranks != 0) {
      fail<InputError>("parallelize: '{}' has {} experts, which {} expert ranks cannot divide; use {} expert ranks",
                       experts->path(), experts->size(), ranks, rank_counts_dividing(common_expert_count(model)));
    }
    if (!ModuleAccess::state(*experts).around_hooks.empty()) {
      fail<InputError>("parallelize: expert parallelism splits '{}', which has an around-hook; remove that",
                       experts->path());
    }
  }
}

std::vector<int64_t> checked_counts(const nn::Experts& experts, const Tensor& rows, const Tensor& counts) {
  const Shape& shape = array_of(rows, "Experts").shape();
  const Array& given = array_of(counts, "Experts");
  if (shape.size() == 2 && given.dtype() == DType::i64 && given.shape() == Shape{experts.size()}) {
    std::vector<int64_t> values(experts.size());
    read_into(values.data(), DType::i64, given);
    const bool are_in_range =
        std::ranges::all_of(values, [&](int64_t count) { return count >= 0 && count <= shape[0]; });
    if (are_in_range && std::reduce(values.begin(), values.end()) == shape[0]) return values;
  }
  fail("Experts: the rows are {} and the counts {} {}; give a matrix, and {} i64 counts that add up to its rows", shape,
       given.shape(), given.dtype(), experts.size());
}

bool trains_any(const nn::Experts& experts) {
  for (int64_t expert = 0; expert < experts.size(); ++expert) {
    const auto [gate, up, down] = experts.weights(expert);
    if (tracks(gate) || tracks(up) || tracks(down)) return true;
  }
  return false;
}

nn::AroundHook expert_forward(const nn::Experts& experts, const dist::ProcessGroup& group) {
  return [&experts, group](const std::vector<Tensor>& inputs, const TensorFunction& /*forward*/) {
    const Tensor& rows = inputs.at(0);
    const std::vector<int64_t> counts = checked_counts(experts, rows, inputs.at(1));
    const TokenExchange exchange(group, counts, rows.device());
    const int64_t first = experts.size() / group.size() * group.rank();
    Tensor results = experts.run(exchange.dispatch(rows), exchange.own_counts(), first);
    // A rank whose own experts are frozen must still send its gradients to those that train.
    if (!tracks(results) && trains_any(experts)) results = results.detach().requires_grad_();
    return std::vector{exchange.combine(results)};
  };
}

}  // namespace

int64_t common_expert_count(const nn::ModuleBase& model) {
  int64_t common = 0;
  for (const nn::Experts* experts : expert_layers(model)) common = std::gcd(common, experts->size());
  return common;
}

std::vector<Tensor> expert_parameters(const nn::ModuleBase& model) {
  std::vector<Tensor> parameters;
  for (const nn::Experts* experts : expert_layers(model))
    std::ranges::move(experts->parameters(), std::back_inserter(parameters));
  return parameters;
}

void distribute_experts(ParallelState& state, LayoutMap& layouts) {
  const dist::ProcessGroup& group = state.mesh.expert();
  const std::vector<nn::Experts*> layers = expert_layers(*state.model);
  require_splittable(*state.model, layers, group.size());
  for (nn::Experts* experts : layers) {
    for (int64_t expert = 0; expert < experts->size(); ++expert) {
      const auto holder = static_cast<int>(expert / (experts->size() / group.size()));
      const auto [gate, up, down] = experts->weights(expert);
      for (const Tensor& weight : {gate, up, down}) layouts[&impl_of(weight)].expert_rank = holder;
    }
    state.hooks.push_back(experts->register_around_hook(expert_forward(*experts, group)));
  }
}

}  // namespace tessera::detail
