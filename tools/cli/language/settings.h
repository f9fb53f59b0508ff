#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer.h"
#include "nn/lora.h"
#include "nn/models/causal_lm_config.h"
#include "tools/cli/options/settings.h"

namespace tessera::cli::language {

/// Where the model comes from, once `--model`, `--weights` and `--init` have been followed. An empty path means none.
struct ModelSource {
  nn::CausalLMConfig config;
  std::filesystem::path folder;   ///< It has config.json. For an adapter, this is the base model's.
  std::filesystem::path weights;  ///< A folder, a file or an index. Without it the weights are random.
  std::filesystem::path adapter;  ///< A folder in PEFT's layout.
  std::optional<nn::LoraOptions> lora;
};

/// What the language workload's flags set. options.cpp describes each.
struct LanguageSettings {
  std::string tokenizer;
  std::optional<int64_t> seq_len;  ///< `read_model` fills it in.
  bool pack = true;
  std::optional<double> balance_loss;

  int64_t lora_rank = 0;
  nn::LoraOptions lora;
  bool merge = true;

  // The rest comes from files, not from a flag.
  ModelSource source;
  bool may_shorten = false;                        ///< Whether `seq_len` is a default, which small data may lower.
  std::optional<data::Tokenizer> saved_tokenizer;  ///< The one to save with the weights.
  std::string test_fingerprint;
};

inline LanguageSettings& language_of(Settings& settings) { return settings.of<LanguageSettings>(); }
inline const LanguageSettings& language_of(const Settings& settings) { return settings.of<LanguageSettings>(); }

inline constexpr int64_t usual_seq_len = 1024;

inline int64_t seq_len_of(const Settings& settings) { return language_of(settings).seq_len.value_or(usual_seq_len); }

}  // namespace tessera::cli::language
