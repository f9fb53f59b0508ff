#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "../nn/module_base.h"

namespace tessera {

namespace dist {

struct ColumnOptions {
  /// The number of equal parts in the output, each sharded separately. Use 3 for a fused q, k and v projection.
  int64_t n_cast = 1;
  std::vector<int64_t> parts{};  ///< The sizes of unequal parts, instead of `n_cast`.
  int64_t head_dim = 1;          ///< Shards hold multiples of this many consecutive outputs.
  bool gather_output = false;    ///< All-gathers the output on every rank.
  /// Set this for your own layer that computes x W + b, with parameters `weight` [in, out] and optionally `bias`.
  bool transposed = false;
  /// Allows more ranks than heads, as the keys and values of grouped-query attention need. Each head is then replicated
  /// on as many consecutive ranks as it takes, which sum its gradient.
  bool replicate_heads = false;
};

/// The same options as in ColumnOptions, applied to the inputs.
struct RowOptions {
  int64_t n_cast = 1;
  std::vector<int64_t> parts{};
  bool transposed = false;
};

struct VocabularyOptions {
  /// Applies to an output head. If false, each rank keeps only its own classes' logits, for `vocabulary_cross_entropy`.
  bool gather_output = true;
};

struct SequenceOptions {
  int64_t dim = 1;  ///< The sequence dimension.
};

}  // namespace dist

namespace detail {

struct SummedGradients {};
struct SplitExperts {};
/// Finds a count in a module, or returns null if the module has another type.
using CountFinder = std::function<int64_t*(nn::ModuleBase&)>;

}  // namespace detail

namespace dist {

/// How a rule shards a module. The functions below create one.
struct Split {
  std::variant<ColumnOptions, RowOptions, VocabularyOptions, SequenceOptions, detail::SummedGradients,
               detail::CountFinder, detail::SplitExperts>
      how;
};

/// Shards a `Linear`'s outputs across the tensor-parallel ranks.
inline Split column(const ColumnOptions& options = {}) { return {options}; }
/// Shards a `Linear`'s inputs and all-reduces the results. It accepts a column layer's sharded output or a full input.
inline Split row(const RowOptions& options = {}) { return {options}; }
/// Shards an `Embedding`'s rows or a `Linear` head's classes. Their number need not be a multiple of the ranks.
inline Split vocabulary(const VocabularyOptions& options = {}) { return {options}; }
/// Marks the region for `sequence_parallel`. Activations are sharded by token from the first argument of the first
/// matching module to the first result of the last. Except between a column layer and its row layer, these modules must
/// treat each token independently.
inline Split sequence(const SequenceOptions& options = {}) { return {options}; }
/// Sums the gradients of a module whose parameters are replicated but act between a column and a row layer, such as a
/// norm that all heads share.
inline Split sum_gradients() { return {detail::SummedGradients{}}; }
/// Shards the intermediate width of every expert in an `nn::MixtureOfExperts`. Each rank routes all the tokens, and the
/// layer communicates as one column and one row layer do.
inline Split split_experts() { return {detail::SplitExperts{}}; }

/// Divides an integer member of a module, such as its number of heads, by the number of tensor-parallel ranks.
template <class M>
Split divide(int64_t M::* count) {
  return {detail::CountFinder([count](nn::ModuleBase& module) -> int64_t* {
    M* typed = dynamic_cast<M*>(&module);
    return typed == nullptr ? nullptr : &(typed->*count);
  })};
}

/// Selects the modules that a rule applies to.
struct Selector {
  /// Selects by path from the model. `*` matches any characters within one path component.
  Selector(std::string path_pattern) : pattern(std::move(path_pattern)) {}
  Selector(const char* path_pattern) : pattern(path_pattern) {}

  std::string pattern;
  /// If set, paths are relative to each module that this function accepts.
  std::function<bool(const nn::ModuleBase&)> is_origin;
};

/// Selects every module of type M or, given a pattern, the modules at that path below each one.
template <class M>
Selector of_type(std::string pattern = {}) {
  Selector selector(std::move(pattern));
  selector.is_origin = [](const nn::ModuleBase& module) { return dynamic_cast<const M*>(&module) != nullptr; };
  return selector;
}

struct Rule {
  Selector modules;
  Split split;
  bool optional = false;  ///< If true, the rule is allowed to match nothing.
};

/// Says which layers tensor parallelism shards, and how.
using Plan = std::vector<Rule>;

/// Returns the plan that `parallelize` uses by default for a bundled model. Throws InputError for any other model.
Plan bundled_plan(const nn::ModuleBase& model);
/// Returns a plan that shards every `nn::TransformerBlock`, and makes the blocks the sequence-parallel region.
Plan transformer_plan();

}  // namespace dist
}  // namespace tessera
