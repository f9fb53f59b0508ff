#include <algorithm>
#include <typeinfo>
#include <unordered_set>

#include "core/errors/fail.h"
#include "distributed/parallel/parallel_state.h"
#include "distributed/tensor_parallel/assignment.h"
#include "distributed/tensor_parallel/bundled_plans.h"
#include "distributed/tensor_parallel/split_layers.h"
#include "nn/attention.h"
#include "nn/experts/routing.h"
#include "nn/lora/adapter.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

/// How a parameter lies on the tensor axis.
struct TensorAxisLayout {
  Distribution distribution;
  std::optional<Slice> slice{};  ///< Set if it is sharded.
  int slice_copies = 1;
};

TensorAxisLayout sharded(const Partition& partition, int rank, int dim) {
  return {Distribution::sharded, partition.slice(rank, dim), partition.copies()};
}

TensorAxisLayout unsharded(bool gradient_is_partial) {
  return {gradient_is_partial ? Distribution::partial : Distribution::replicated};
}

bool same_layout(const TensorAxisLayout& a, const TensorAxisLayout& b) {
  if (!a.slice || !b.slice) return a.distribution == b.distribution;
  return a.slice->dim == b.slice->dim && a.slice_copies == b.slice_copies &&
         std::equal(a.slice->ranges.begin(), a.slice->ranges.end(), b.slice->ranges.begin(), b.slice->ranges.end(),
                    [](const Slice::Range& x, const Slice::Range& y) { return x.length == y.length; });
}

/// The layer's weight and bias. A class derived from `Linear` may compute anything, so only the class itself will do.
std::pair<Tensor, Tensor> affine_parameters(const Assignment& assignment, bool transposed) {
  const nn::ModuleBase& module = *assignment.module;
  const nn::NamedTensors parameters = module.named_parameters();
  const auto named = [&](std::string_view name) {
    const auto found =
        std::find_if(parameters.begin(), parameters.end(), [&](auto& entry) { return entry.first == name; });
    return found == parameters.end() ? Tensor() : found->second;
  };
  const Tensor weight = named("weight");
  const Tensor bias = named("bias");
  const bool is_transposed_affine = weight.defined() && weight.dim() == 2 &&
                                    parameters.size() == (bias.defined() ? 2U : 1U) &&
                                    (!bias.defined() || bias.shape() == Shape{weight.size(1)});
  if (typeid(module) == typeid(nn::Linear) ? transposed : !(transposed && is_transposed_affine)) {
    fail<InputError>(
        "parallelize: the plan cannot split '{}', a {}, that way; it splits a Linear, an Embedding by vocabulary, and "
        "with `transposed` another layer that has just a weight [in, out] and a bias",
        assignment.path, class_name(module));
  }
  return {weight, bias};
}

/// The library's attention layers say how their projections are laid out, so a rule need not.
Partition::Parts column_parts(const Assignment& assignment, const dist::ColumnOptions& options) {
  if (const auto* attention = dynamic_cast<const nn::SelfAttention*>(assignment.parent)) {
    const int64_t group = attention->group_size();
    const int64_t shared = attention->qkv.weight.size(0) / (group + 2);
    if (assignment.module == &attention->qkv) {
      if (group == 1) return {.n_cast = 3, .head_dim = attention->head_dim()};
      return {1, {group * shared, shared, shared}, attention->head_dim()};
    }
  }
  if (const auto* attention = dynamic_cast<const nn::MultiheadAttention*>(assignment.parent)) {
    if (assignment.module != &attention->out_proj) return {.head_dim = attention->head_dim()};
  }
  return {options.n_cast, options.parts, options.head_dim, options.replicate_heads};
}

/// Checks a whole plan, and only then changes the model.
class PlanBuilder {
 public:
  explicit PlanBuilder(dist::ProcessGroup group) : group_(std::move(group)) {}

  void add(const Assignment& assignment) {
    if (is_lora_factor(*assignment.module)) return;  // Its layer places it.
    for (int64_t* count : assignment.counts) divide_count(assignment, count);
    if (assignment.is_sequence_module) shard_tokens(assignment);
    if (assignment.layer_split == nullptr) {
      if (!in_split_experts_.contains(assignment.module)) keep_whole(assignment);
      return;
    }
    if (!ModuleAccess::state(*assignment.module).around_hooks.empty()) {
      fail<InputError>("parallelize: the plan splits '{}', which has an around-hook; remove that", assignment.path);
    }
    const auto& how = assignment.layer_split->how;
    if (const auto* options = std::get_if<dist::ColumnOptions>(&how)) split_column(assignment, *options);
    if (const auto* options = std::get_if<dist::RowOptions>(&how)) split_row(assignment, *options);
    if (const auto* options = std::get_if<dist::VocabularyOptions>(&how)) split_vocabulary(assignment, *options);
    if (std::holds_alternative<SplitExperts>(how)) split_experts(assignment);
  }

  void install(std::vector<HookHandle>& hooks, LayoutMap& layouts) const {
    for (const auto& change : changes_) hooks.push_back(change());
    for (const auto& [parameter, request] : requests_) {
      layouts[parameter].slice = request.layout.slice;
      layouts[parameter].slice_copies = request.layout.slice_copies;
      layouts[parameter].along[Axis::tensor] = request.layout.distribution;
    }
  }

 private:
  struct Request {
    std::string path;
    TensorAxisLayout layout;
  };

  /// The column layers among a module's children.
  struct Siblings {
    int count = 0;
    std::shared_ptr<SiblingInputs> inputs = make_sibling_inputs();
  };

  void request(const Assignment& assignment, const Tensor& parameter, const TensorAxisLayout& layout) {
    if (!parameter.defined()) return;
    const Request& first = requests_.try_emplace(&impl_of(parameter), assignment.path, layout).first->second;
    if (same_layout(first.layout, layout)) return;
    fail<InputError>("parallelize: '{}' and '{}' share a parameter of shape {}; the plan must treat both alike",
                     first.path, assignment.path, parameter.shape());
  }

  void replace_forward(const Assignment& assignment, nn::AroundHook hook) {
    changes_.emplace_back(
        [module = assignment.module, hook = std::move(hook)] { return module->register_around_hook(hook); });
  }

  void run_before(const Assignment& assignment, nn::ForwardPreHook hook) {
    changes_.emplace_back(
        [module = assignment.module, hook = std::move(hook)] { return module->register_forward_pre_hook(hook); });
  }

  void keep_whole(const Assignment& assignment) {
    if (assignment.token_dim && (dynamic_cast<const nn::SelfAttention*>(assignment.parent) != nullptr ||
                                 dynamic_cast<const nn::MultiheadAttention*>(assignment.parent) != nullptr)) {
      fail<InputError>(
          "parallelize: under sequence parallelism, attention would see only one rank's tokens; split '{}'",
          assignment.path);
    }
    if (assignment.token_dim && dynamic_cast<const nn::MixtureOfExperts*>(assignment.module) != nullptr) {
      fail<InputError>(
          "parallelize: under sequence parallelism, '{}' would route only one rank's tokens; give it split_experts()",
          assignment.path);
    }
    const bool is_partial = assignment.sums_gradients || assignment.token_dim.has_value();
    const bool has_adapter = adapter_of(*assignment.module).has_value();
    const std::vector<Tensor> parameters = assignment.module->parameters(/*recurse=*/has_adapter);
    for (const Tensor& parameter : parameters) request(assignment, parameter, unsharded(is_partial));
    if (!is_partial && !parameters.empty()) run_before(assignment, require_whole_inputs(assignment.path));
  }

  /// Requests the slices of a layer whose weight is cut along `dim`.
  SplitLayer slice(const Assignment& assignment, const Tensor& weight, const Tensor& bias, bool transposed, int dim,
                   Partition partition) {
    request(assignment, weight, sharded(partition, group_.rank(), dim));
    const bool cuts_outputs = (dim == 0) != transposed;
    request(assignment, bias,
            cuts_outputs ? sharded(partition, group_.rank(), 0) : unsharded(assignment.token_dim.has_value()));
    if (const std::optional<Adapter> adapter = adapter_of(*assignment.module)) {
      request(assignment, cuts_outputs ? adapter->b : adapter->a, requests_.at(&impl_of(weight)).layout);
      request(assignment, cuts_outputs ? adapter->a : adapter->b, unsharded(/*gradient_is_partial=*/true));
    }
    return {assignment.path,      weight,           bias, transposed, std::move(partition), group_,
            assignment.token_dim, assignment.module};
  }

  SplitLayer slice_evenly(const Assignment& assignment, bool transposed, bool cuts_outputs,
                          const Partition::Parts& parts) {
    const auto [weight, bias] = affine_parameters(assignment, transposed);
    const int dim = cuts_outputs == transposed ? 1 : 0;
    return slice(assignment, weight, bias, transposed, dim,
                 Partition::even(weight.size(dim), parts, group_.size(), text("parallelize: '{}'", assignment.path),
                                 cuts_outputs ? "outputs" : "inputs"));
  }

  static void refuse_in_sequence(const Assignment& assignment, std::string_view what) {
    if (!assignment.token_dim) return;
    fail<InputError>("parallelize: '{}' has {}, so it must lie outside the modules of a sequence rule", assignment.path,
                     what);
  }

  void split_column(const Assignment& assignment, const dist::ColumnOptions& options) {
    if (options.gather_output) refuse_in_sequence(assignment, "a gathered output");
    if (options.gather_output && options.replicate_heads) {
      fail<InputError>("parallelize: '{}' has both gather_output and replicate_heads; keep one", assignment.path);
    }
    SplitLayer layer = slice_evenly(assignment, options.transposed, true, column_parts(assignment, options));
    layer.siblings = join_siblings(assignment.parent);
    replace_forward(assignment, column_forward(std::move(layer), options.gather_output));
  }

  /// A parent gets hooks once it has a second column layer.
  std::shared_ptr<SiblingInputs> join_siblings(nn::ModuleBase* parent) {
    Siblings& siblings = siblings_[parent];
    if (++siblings.count == 2) {
      const std::shared_ptr<SiblingInputs>& inputs = siblings.inputs;
      changes_.emplace_back([parent, inputs] { return parent->register_forward_pre_hook(open_sharing(inputs)); });
      changes_.emplace_back([parent, inputs] { return parent->register_forward_hook(close_sharing(inputs)); });
    }
    return siblings.inputs;
  }

  void split_row(const Assignment& assignment, const dist::RowOptions& options) {
    replace_forward(assignment,
                    row_forward(slice_evenly(assignment, options.transposed, false, {options.n_cast, options.parts})));
  }

  void split_vocabulary(const Assignment& assignment, const dist::VocabularyOptions& options) {
    refuse_in_sequence(assignment, "a vocabulary split");
    const nn::ModuleBase& module = *assignment.module;
    const auto* table = typeid(module) == typeid(nn::Embedding) ? dynamic_cast<const nn::Embedding*>(&module) : nullptr;
    const auto [weight, bias] =
        table != nullptr ? std::pair(table->weight, Tensor()) : affine_parameters(assignment, false);
    if (weight.size(0) < group_.size()) {
      fail<InputError>("parallelize: '{}' has a vocabulary of {}, too few for {} ranks", assignment.path,
                       weight.size(0), group_.size());
    }
    SplitLayer layer = slice(assignment, weight, bias, false, 0, Partition::balanced(weight.size(0), group_.size()));
    replace_forward(assignment, table != nullptr ? embedding_forward(std::move(layer), table->options().padding_idx)
                                                 : head_forward(std::move(layer), options.gather_output));
  }

  void split_experts(const Assignment& assignment) {
    const auto* layer = dynamic_cast<const nn::MixtureOfExperts*>(assignment.module);
    if (layer == nullptr) {
      fail<InputError>("parallelize: the plan gives split_experts() to '{}', a {}; it needs an nn::MixtureOfExperts",
                       assignment.path, class_name(*assignment.module));
    }
    const Partition width = Partition::even(layer->experts.weights(0).up.size(0), {}, group_.size(),
                                            text("parallelize: each expert of '{}'", assignment.path), "features");
    for (int64_t expert = 0; expert < layer->experts.size(); ++expert) {
      const auto [gate, up, down] = layer->experts.weights(expert);
      request(assignment, gate, sharded(width, group_.rank(), 0));
      request(assignment, up, sharded(width, group_.rank(), 0));
      request(assignment, down, sharded(width, group_.rank(), 1));
    }
    // The routing weights multiply this rank's term of the experts' outputs.
    request(assignment, layer->router_weight, unsharded(/*gradient_is_partial=*/true));
    for (const auto& [path, inner] : layer->named_modules()) in_split_experts_.insert(inner);
    replace_forward(
        assignment,
        experts_forward(
            {assignment.path, layer->router_weight, {}, false, width, group_, assignment.token_dim, layer}));
    changes_.emplace_back([router = RouterState::of(*layer), ranks = group_.size()] {
      router->tensor_ranks = ranks;
      return HookHandle([router] { router->tensor_ranks = 1; });
    });
  }

  void shard_tokens(const Assignment& assignment) {
    const SequenceModule sequence{assignment.path, assignment.token_dim.value_or(0), group_};
    run_before(assignment, enter_sequence(sequence, assignment.begins_sequence));
    if (!assignment.ends_sequence) return;
    changes_.emplace_back(
        [module = assignment.module, sequence] { return module->register_forward_hook(leave_sequence(sequence)); });
  }

  void divide_count(const Assignment& assignment, int64_t* count) {
    const int64_t whole = *count;
    if (whole % group_.size() != 0) {
      fail<InputError>("parallelize: '{}' has a count of {}, which {} ranks cannot divide; use {} ranks",
                       assignment.path, whole, group_.size(), rank_counts_dividing(whole));
    }
    changes_.emplace_back(
        [count, whole, ranks = group_.size(), alive = std::weak_ptr(ModuleAccess::state(*assignment.module).lifetime)] {
          *count = whole / ranks;
          return HookHandle([count, whole, alive] {
            if (!alive.expired()) *count = whole;
          });
        });
  }

  dist::ProcessGroup group_;
  std::vector<std::function<HookHandle()>> changes_;
  std::unordered_map<const TensorImpl*, Request> requests_;
  std::unordered_map<const nn::ModuleBase*, Siblings> siblings_;
  std::unordered_set<const nn::ModuleBase*> in_split_experts_;
};

}  // namespace

void apply_tensor_plan(ParallelState& state, LayoutMap& layouts) {
  const dist::Plan plan = state.options.plan.empty() ? dist::bundled_plan(*state.model) : state.options.plan;
  PlanBuilder builder(state.mesh.tensor());
  const std::vector<Assignment> assignments = assign_rules(*state.model, plan, state.options.sequence_parallel);
  try {
    for (const Assignment& assignment : assignments) builder.add(assignment);
  } catch (const InputError&) {
    // One layer's advice may name sizes that another layer refuses.
    require_bundled_plan_fits(*state.model, state.mesh.tensor().size());
    throw;
  }
  builder.install(state.hooks, layouts);
}

}  // namespace tessera::detail
