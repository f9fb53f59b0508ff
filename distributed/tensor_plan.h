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
  /// The outputs are this many equal parts, each divided on its own: 3 for a fused q, k and v.
  int64_t n_cast = 1;
  std::vector<int64_t> parts{};  ///< Instead of `n_cast`, the sizes of unequal parts.
  int64_t head_dim = 1;          ///< This many consecutive outputs stay on one rank.
  bool gather_output = false;    ///< Every rank gets all the outputs.
  /// The layer is the user's own x W + b, with parameters `weight`, stored [in, out], and optionally `bias`.
  bool transposed = false;
};

/// As for a column split, but of the inputs.
struct RowOptions {
  int64_t n_cast = 1;
  std::vector<int64_t> parts{};
  bool transposed = false;
};

struct VocabularyOptions {
  /// For a head. Off, each rank keeps its own classes' logits, for `vocabulary_cross_entropy`.
  bool gather_output = true;
};

struct SequenceOptions {
  int64_t dim = 1;  ///< The dimension of the tokens.
};

}  // namespace dist

namespace detail {

struct SummedGradients {};
/// Finds a count in a module; null if the module is of another type.
using CountFinder = std::function<int64_t*(nn::ModuleBase&)>;

}  // namespace detail

namespace dist {

/// What a rule does to a module. The functions below make one.
struct Split {
  std::variant<ColumnOptions, RowOptions, VocabularyOptions, SequenceOptions, detail::SummedGradients,
               detail::CountFinder>
      how;
};

/// Divides a `Linear`'s outputs among the tensor ranks.
inline Split column(const ColumnOptions& options = {}) { return {options}; }
/// Divides a `Linear`'s inputs and sums the results. It takes a column layer's divided output, or a whole input.
inline Split row(const RowOptions& options = {}) { return {options}; }
/// Divides an `Embedding`'s rows or a `Linear` head's classes, of any number.
inline Split vocabulary(const VocabularyOptions& options = {}) { return {options}; }
/// With `sequence_parallel`, activations are divided by token from the first argument of the first module that the rule
/// matches to the first result of the last. Outside their column-to-row stretches, these must treat each token alone.
inline Split sequence(const SequenceOptions& options = {}) { return {options}; }
/// For a module whose own parameters stay whole but act between a column and a row layer, as a norm that heads share.
inline Split sum_gradients() { return {detail::SummedGradients{}}; }

/// Divides a module's own count, such as its number of heads, by the number of tensor ranks.
template <class M>
Split divide(int64_t M::* count) {
  return {detail::CountFinder([count](nn::ModuleBase& module) -> int64_t* {
    M* typed = dynamic_cast<M*>(&module);
    return typed == nullptr ? nullptr : &(typed->*count);
  })};
}

/// The modules that a rule is for.
struct Selector {
  /// By path from the model, with `*` for any run of characters within one part.
  Selector(std::string path_pattern) : pattern(std::move(path_pattern)) {}
  Selector(const char* path_pattern) : pattern(path_pattern) {}

  std::string pattern;
  /// If set, paths start from each module that this accepts.
  std::function<bool(const nn::ModuleBase&)> is_origin;
};

/// Every module of type M, or with a pattern the modules at that path from each.
template <class M>
Selector of_type(std::string pattern = {}) {
  Selector selector(std::move(pattern));
  selector.is_origin = [](const nn::ModuleBase& module) { return dynamic_cast<const M*>(&module) != nullptr; };
  return selector;
}

struct Rule {
  Selector modules;
  Split split;
  bool optional = false;  ///< It may match nothing.
};

/// Which layers tensor parallelism splits, and how.
using Plan = std::vector<Rule>;

/// The plan that `parallelize` uses for a bundled model when given none. Throws InputError for any other model.
Plan bundled_plan(const nn::ModuleBase& model);
/// Splits every `nn::TransformerBlock`, and makes the blocks the stretch for sequence parallelism.
Plan transformer_plan();

}  // namespace dist
}  // namespace tessera
