#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nn/models/causal_lm.h"
#include "tools/cli/language/settings.h"

// From `--model`, `--weights` and `--init` to a decoder and its tokenizer.
namespace tessera::cli::language {

/// Whether the folder holds a language model or an adapter, and not an image model's config.json.
bool holds_model(const std::filesystem::path& folder);
/// Whether `--model` names a folder with weights, even ones that cannot be read.
bool has_weights(const std::string& model);

/// Fills in `LanguageSettings::source` and the sequence length. It reads no weights.
void read_model(Settings& settings);

/// Rounds a default `--seq-len` down to one that the context ranks can split.
int64_t splittable_length(const Settings& settings, int64_t tokens);

// The rest needs `read_model` to have run.

inline const nn::CausalLMConfig& model_config(const Settings& settings) { return language_of(settings).source.config; }
/// The folder that has config.json, which for an adapter is its base's. Empty for a bundled model.
inline const std::filesystem::path& model_folder(const Settings& settings) {
  return language_of(settings).source.folder;
}

/// With its adapters, if it has any.
std::unique_ptr<nn::Module> make_model(const Settings& settings);
/// For a model from `make_model`.
inline nn::CausalLM& decoder_of(nn::ModuleBase& model) { return dynamic_cast<nn::CausalLM&>(model); }

/// Throws InputError if there is no tokenizer, or if it is not the model's.
data::Tokenizer open_tokenizer(const Settings& settings);
/// For work that can do without one. If the model's own tokenizer cannot be read, that is only a warning.
std::optional<data::Tokenizer> open_any_tokenizer(const Settings& settings, std::vector<std::string>& warnings);

}  // namespace tessera::cli::language
