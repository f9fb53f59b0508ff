#pragma once

#include <string>

#include "tools/cli/options/option.h"

namespace tessera::cli {

/// For a recipe that names no batch size.
inline constexpr int64_t default_micro_batch_size = 128;

std::string default_recipe(const std::string& model);

/// What a model has under any recipe, unless the recipe or the user says otherwise.
Values model_values(const std::string& model);

/// The defaults that a recipe supplies. `optimizer` is the user's choice, or empty: a rate and a decay that suit SGD
/// would wreck Adam, so they follow it.
Values recipe_values(const std::string& recipe, const std::string& model, const std::string& optimizer);

}  // namespace tessera::cli
