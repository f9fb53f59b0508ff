#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/tensor_plan.h"

namespace tessera::detail {

/// What a plan says about one module.
struct Assignment {
  std::string path;
  nn::ModuleBase* module = nullptr;
  nn::ModuleBase* parent = nullptr;

  const dist::Split* layer_split = nullptr;  ///< By column, row or vocabulary, or of experts.
  std::vector<int64_t*> counts{};            ///< Counts, such as of heads, to divide by the number of ranks.
  bool sums_gradients = false;

  // All unset without sequence parallelism.
  std::optional<int64_t> token_dim{};  ///< Set in and below the modules of a sequence rule.
  bool is_sequence_module = false;
  bool begins_sequence = false;
  bool ends_sequence = false;
};

/// One for each module, parents first; they point into `plan`. Throws InputError for rules that miss or conflict.
std::vector<Assignment> assign_rules(const nn::ModuleBase& model, const dist::Plan& plan, bool sequence_parallel);

}  // namespace tessera::detail
