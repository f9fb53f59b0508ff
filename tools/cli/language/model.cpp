#include "tools/cli/language/model.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/errors/fail.h"
#include "data/codecs/input_file.h"
#include "tools/cli/language/weights.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/workload.h"

namespace tessera::cli::language {
namespace {

namespace fs = std::filesystem;
using detail::fail;

/// A broken link counts, so that reading it is an error.
bool has_file(const fs::path& folder, const char* name) {
  std::error_code ignored;
  return !folder.empty() && fs::exists(fs::symlink_status(folder / name, ignored));
}

void read_folder(ModelSource& source, const std::string& model) {
  if (!is_folder_model(model)) {
    source.config = nn::CausalLMConfig::smollm2_135m();
    return;
  }
  if (!has_file(model, "config.json")) {
    fail<InputError>(
        "--model: {} has no config.json; {}", model,
        nn::is_adapter_folder(model)
            ? "it holds an adapter, so merge it with `tessera export`, or give its base as --model and "
              "it as --init"
            : "give a language model's folder in transformers' layout, or one of " + join(model_names(), ", "));
  }
  source.folder = model;
  source.config = nn::CausalLMConfig::from_file(source.folder);
  if (has_weights(model)) source.weights = source.folder;
}

/// `--model` replaces the base that the adapter names.
void read_adapter(ModelSource& source, const fs::path& adapter, const std::string& model) {
  source.adapter = adapter;
  source.lora = nn::read_lora_options(adapter);
  const std::string base = nn::is_adapter_folder(model) ? source.lora->base_model_name_or_path : model;
  if (is_folder_model(model) && !has_file(base, "config.json")) {
    fail<InputError>("{} is an adapter for '{}', and no model's folder is there; give that folder with --model",
                     adapter / "adapter_config.json", printable_text(base));
  }
  read_folder(source, is_folder_model(model) ? absolute_path(base) : model);
}

/// For `--weights`. A config.json beside them describes them better than `--model` does.
ModelSource saved_source(const Settings& settings) {
  ModelSource source;
  const fs::path folder = folder_of(settings.weights);
  if (is_adapter(settings.weights)) {
    read_adapter(source, folder, settings.model);
    return source;
  }
  read_folder(source, holds_model(folder) && has_file(folder, "config.json") ? absolute_path(folder) : settings.model);
  source.weights = settings.weights;
  return source;
}

/// The flags that build these adapters, if every block has the same ones.
std::string lora_flags(const nn::LoraOptions& lora) {
  std::string flags = detail::text("--lora-rank {} --lora-alpha {}", lora.r, lora.lora_alpha);
  if (lora.use_rslora) flags += " --rslora";
  std::set<std::string> names;
  for (const std::string& path : lora.target_modules) {
    names.insert(shell_word(printable_text(path.substr(path.rfind('.') + 1))));
  }
  return flags + " --lora-targets " + join({names.begin(), names.end()}, " ");
}

ModelSource training_source(const Settings& settings) {
  const LanguageSettings& own = language_of(settings);
  ModelSource source;
  read_folder(source, settings.model);
  if (own.lora_rank > 0) {
    source.lora = own.lora;
    source.lora->r = own.lora_rank;
    source.lora->base_model_name_or_path = absolute_path(settings.model);
    // Names may also be separated by commas.
    std::vector<std::string>& targets = source.lora->target_modules;
    targets = split(join(targets, ","), ',');
    std::erase(targets, "");
  }
  if (settings.init.empty()) return source;

  if (std::error_code ignored; !fs::exists(settings.init, ignored)) {
    // A resumed run no longer needs it.
    if (!settings.resume) fail<InputError>("--init: {} does not exist; give a run or a model's folder", settings.init);
  } else if (source.lora && !is_adapter(settings.init)) {
    fail<InputError>("--init: {} is not an adapter; to adapt those weights, give their folder as --model",
                     settings.init);
  } else if (!source.lora && is_adapter(settings.init)) {
    fail<InputError>("--init: {} is an adapter; add {}, or merge it with `tessera export`", settings.init,
                     lora_flags(nn::read_lora_options(folder_of(settings.init))));
  }
  if (source.lora) {
    source.adapter = folder_of(settings.init);
  } else {
    source.weights = settings.init;
  }
  return source;
}

/// Empty if there is no tokenizer.
fs::path find_tokenizer(const Settings& settings) {
  if (const std::string& given = language_of(settings).tokenizer; !given.empty()) return given;
  std::vector<fs::path> folders;
  if (!settings.weights.empty()) folders = {folder_of(settings.weights), recorded_data(settings).tokenizer};
  if (!settings.init.empty()) folders = {folder_of(settings.init)};
  folders.push_back(model_folder(settings));
  const auto found = std::ranges::find_if(folders, [](const fs::path& at) { return has_file(at, "tokenizer.json"); });
  return found == folders.end() ? fs::path() : *found;
}

/// A few ids may differ, because chat models rename reserved tokens.
void require_same_tokens(const data::Tokenizer& given, const fs::path& folder) {
  std::optional<data::Tokenizer> own;
  try {
    own.emplace(folder);
  } catch (const InputError&) {
    return;  // That may be why another was given.
  }
  std::vector<int64_t> different;
  for (int64_t id = 0; id < own->vocab_size(); ++id) {
    if (own->decode(std::array{id}) != given.decode(std::array{id})) different.push_back(id);
  }
  if (std::ssize(different) <= own->vocab_size() / 20) return;
  const std::array first{different.front()};
  fail<InputError>(
      "--tokenizer: {} is not the tokenizer of these weights: {} of the {} ids in {} differ, and id {} is '{}' here "
      "but '{}' there; leave the flag out",
      given.path(), different.size(), own->vocab_size(), own->path(), first[0], printable_text(given.decode(first)),
      printable_text(own->decode(first)));
}

void require_fitting_tokenizer(const data::Tokenizer& tokenizer, const Settings& settings) {
  const ModelSource& source = language_of(settings).source;
  if (tokenizer.vocab_size() > source.config.vocab_size) {
    fail<InputError>("{} has ids up to {}, and vocab_size in {} is {}; use the model's own tokenizer", tokenizer.path(),
                     tokenizer.vocab_size() - 1,
                     source.folder.empty() ? "--model " + settings.model : (source.folder / "config.json").string(),
                     source.config.vocab_size);
  }
  const bool is_given = !language_of(settings).tokenizer.empty();
  if (is_given && !source.weights.empty() && has_file(source.folder, "tokenizer.json")) {
    require_same_tokens(tokenizer, source.folder);
  }
}

}  // namespace

bool holds_model(const fs::path& folder) {
  if (nn::is_adapter_folder(folder)) return true;
  if (std::error_code ignored; !fs::is_regular_file(folder / "config.json", ignored)) return false;
  // A search, not a parse, so that a damaged file is reported by the reader that knows what is wrong with it.
  constexpr int64_t most_bytes = 1 << 20;
  const detail::InputFile file = detail::open_file(folder / "config.json");
  const std::string config = detail::read_start(file, std::min(file.bytes, most_bytes));
  return std::ranges::any_of(std::array{"\"vocab_size\"", "CausalLM", "LMHead"},
                             [&](const char* sign) { return config.find(sign) != std::string::npos; });
}

bool has_weights(const std::string& model) {
  if (!is_folder_model(model)) return false;
  std::error_code ignored;
  return std::ranges::any_of(fs::directory_iterator(model, ignored), [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename().string();
    return name.starts_with("pytorch_model") ||
           std::ranges::any_of(std::array{".safetensors", ".index.json", ".pt", ".pth", ".gguf", ".h5", ".msgpack"},
                               [&](const char* ending) { return name.ends_with(ending); });
  });
}

int64_t splittable_length(const Settings& settings, int64_t tokens) {
  const int64_t ranks = settings.layout.sizes[detail::Axis::context].value_or(1);
  return tokens < ranks ? tokens : tokens / ranks * ranks;
}

void read_model(Settings& settings) {
  LanguageSettings& own = language_of(settings);
  own.source = settings.weights.empty() ? training_source(settings) : saved_source(settings);
  const nn::CausalLMConfig& config = own.source.config;
  own.may_shorten = !own.seq_len;
  if (!own.seq_len) own.seq_len = splittable_length(settings, std::min(usual_seq_len, config.max_position_embeddings));
  if (config.model_type == nn::ModelType::gpt2 && *own.seq_len > config.max_position_embeddings) {
    fail<InputError>("--seq-len: {} is more than the {} positions in {}", *own.seq_len, config.max_position_embeddings,
                     own.source.folder / "config.json");
  }
}

std::unique_ptr<nn::Module> make_model(const Settings& settings) {
  const ModelSource& source = language_of(settings).source;
  auto model = std::make_unique<nn::CausalLM>(source.config);
  if (source.lora) nn::add_lora(*model, *source.lora);
  return model;
}

data::Tokenizer open_tokenizer(const Settings& settings) {
  const ModelSource& source = language_of(settings).source;
  const fs::path path = find_tokenizer(settings);
  if (path.empty()) {
    fail<InputError>("{} has no tokenizer.json, which text needs; give a folder that has one with --tokenizer",
                     source.folder.empty() ? "--model " + settings.model : source.folder.string());
  }
  data::Tokenizer tokenizer(path);
  require_fitting_tokenizer(tokenizer, settings);
  return tokenizer;
}

std::optional<data::Tokenizer> open_any_tokenizer(const Settings& settings, std::vector<std::string>& warnings) {
  if (!language_of(settings).tokenizer.empty()) return open_tokenizer(settings);
  const fs::path path = find_tokenizer(settings);
  if (path.empty()) return {};
  std::optional<data::Tokenizer> tokenizer;
  try {
    tokenizer.emplace(path);
  } catch (const InputError& error) {
    warnings.push_back(detail::text("{}; continuing without a tokenizer", error.what()));
    return {};
  }
  require_fitting_tokenizer(*tokenizer, settings);
  return tokenizer;
}

}  // namespace tessera::cli::language
