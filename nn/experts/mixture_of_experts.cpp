#include "nn/mixture_of_experts.h"
#include "autograd/engine/sequence_split.h"
#include "core/dispatch/context.h"

#include <algorithm>
#include <numeric>

#include "autograd/ops/activation.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"
#include "autograd/recompute.h"
#include "nn/experts/dispatch.h"
#include "nn/experts/grouped_linear.h"
#include "nn/experts/routing.h"
#include "nn/layer_support.h"

namespace tessera {
namespace detail {

/// Not a `Linear`, which LoRA and tensor plans would take for one of theirs.
class Router : public nn::Module {
 public:
  Router(int64_t hidden_size, int64_t experts) : weight(parameter("weight", Shape{experts, hidden_size})) {
    init_affine(weight, {});
  }
  Tensor forward(const Tensor& x) override { return linear(x, weight); }

  Tensor& weight;
};

namespace {

class ExpertProjection : public nn::ModuleBase {
 public:
  ExpertProjection(int64_t in, int64_t out) : weight(parameter("weight", Shape{out, in})) { init_affine(weight, {}); }

  Tensor& weight;
};

class Expert : public nn::ModuleBase {
 public:
  Expert(int64_t hidden, int64_t inner, const std::array<std::string, 3>& names)
      : slots{&add<ExpertProjection>(names[0], hidden, inner).weight,
              &add<ExpertProjection>(names[1], hidden, inner).weight,
              &add<ExpertProjection>(names[2], inner, hidden).weight} {}

  std::array<const Tensor*, 3> slots;
};

}  // namespace
}  // namespace detail

namespace nn {

using namespace detail;

Experts::Experts(int64_t hidden_size, int64_t intermediate_size, int64_t num_experts, const Options& options) {
  require_positive("Experts", "hidden_size", hidden_size);
  require_positive("Experts", "intermediate_size", intermediate_size);
  require_positive("Experts", "num_experts", num_experts);
  for (int64_t index = 0; index < num_experts; ++index) {
    slots_.push_back(
        add<Expert>(std::to_string(index), hidden_size, intermediate_size, options.projection_names).slots);
  }
}

ExpertWeights Experts::weights(int64_t expert) const {
  if (expert < 0 || expert >= size()) fail("Experts::weights: there is no expert {} among {}", expert, size());
  const auto& [gate, up, down] = slots_[expert];
  return {*gate, *up, *down};
}

Tensor Experts::forward(const Tensor& rows, const Tensor& counts) {
  const Array& given = array_of(counts, "Experts");
  if (given.dtype() != DType::i64 || given.shape() != Shape{size()} || !given.device().is_cpu()) {
    fail("Experts: the counts are {} {} on {}; they must be i64 [{}] on the CPU", given.dtype(), given.shape(),
         given.device(), size());
  }
  std::vector<int64_t> values(slots_.size());
  read_into(values.data(), DType::i64, given);
  return run(rows, values);
}

Tensor Experts::run(const Tensor& rows, const std::vector<int64_t>& counts, int64_t first) const {
  impl_of(rows, "Experts");
  if (counts.empty() || first < 0 || first > size() - std::ssize(counts)) {
    fail("Experts: it got counts for {} experts from number {} on, and there are {}", counts.size(), first, size());
  }
  const auto is_outside = [&](int64_t count) { return count < 0 || count > rows.size(0); };
  if (rows.dim() != 2 || std::ranges::any_of(counts, is_outside) ||
      std::reduce(counts.begin(), counts.end()) != rows.size(0)) {
    fail("Experts: the rows are {}; they must be [N, hidden], with counts of 0 or more that add up to N", rows.shape());
  }
  const auto project = [&](const Tensor& x, Tensor ExpertWeights::* matrix) {
    std::vector<Tensor> matrices;
    matrices.reserve(counts.size());
    for (int64_t index = 0; index < std::ssize(counts); ++index) matrices.push_back(weights(first + index).*matrix);
    return grouped_linear(x, matrices, counts);
  };
  const Tensor gate = project(rows, &ExpertWeights::gate);
  return project(swiglu(gate, project(rows, &ExpertWeights::up)), &ExpertWeights::down);
}

std::string Experts::extra_repr() const { return text("{}", size()); }

MixtureOfExperts::MixtureOfExperts(int64_t hidden_size, int64_t intermediate_size, int64_t num_experts,
                                   const Options& options)
    : router_weight(add<Router>("gate", require_positive("MixtureOfExperts", "hidden_size", hidden_size),
                                require_positive("MixtureOfExperts", "num_experts", num_experts))
                        .weight),
      experts(add<Experts>("experts", hidden_size,
                           require_positive("MixtureOfExperts", "intermediate_size", intermediate_size), num_experts,
                           options)),
      options_(options),
      gate_(static_cast<Router&>(get_submodule("gate"))),
      router_(std::make_shared<RouterState>()) {
  if (options.top_k < 1 || options.top_k > num_experts) {
    fail("MixtureOfExperts: top_k is {}; it must be from 1 to the {} experts", options.top_k, num_experts);
  }
}

Tensor MixtureOfExperts::forward(const Tensor& x) {
  const DType dtype = product_type("MixtureOfExperts", {x, router_weight});
  const int64_t width = router_weight.size(1);
  if (x.dim() == 0 || x.size(-1) != width) {
    fail("MixtureOfExperts: the input has shape {}; its last dimension must be {}", x.shape(), width);
  }
  // Tokens are sorted by expert, but none affects another's result.
  const ScopedValue unchecked(sequence_split().checker, nullptr);
  const Tensor tokens = x.reshape({x.numel() / width, width}).to(dtype);
  Tensor probabilities = gate_(tokens).to(compute_type(dtype)).softmax(-1);
  const Tensor chosen = probabilities.detach().topk(options_.top_k).indices;
  const Dispatch dispatch(chosen, experts.size());
  if (!is_recomputing()) {
    for (const auto& hook : router_->hooks.current()) probabilities = (*hook)(probabilities, chosen);
  }
  Tensor weights = probabilities.gather(1, chosen);
  if (options_.norm_topk_prob) weights = weights / weights.sum(1, /*keepdim=*/true);

  const Tensor outputs = dispatch.to_tokens(experts(dispatch.to_experts(tokens), dispatch.counts()));
  return (outputs * weights.unsqueeze(2)).sum(1).to(dtype).reshape(x.shape());
}

std::string MixtureOfExperts::extra_repr() const {
  return text("{}, {}, {}, top_k={}{}", router_weight.size(1), experts.weights(0).up.size(0), experts.size(),
              options_.top_k, options_.norm_topk_prob ? "" : ", norm_topk_prob=false");
}

}  // namespace nn
}  // namespace tessera
