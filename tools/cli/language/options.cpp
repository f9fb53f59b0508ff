#include "tools/cli/language/options.h"

#include "core/errors/fail.h"
#include "distributed/pretrained.h"
#include "tools/cli/language/model.h"
#include "tools/cli/run/earlier_run.h"

namespace tessera::cli::language {
namespace {

constexpr Condition adapts{[](const Settings& s) { return language_of(s).lora_rank > 0; }, "--lora-rank"};

/// The settings of an earlier run name a folder without having read it.
bool may_have_experts(const Settings& settings) {
  const ModelSource& source = language_of(settings).source;
  return source.folder.empty() ? is_folder_model(settings.model) : source.config.has_experts();
}

// clang-format off
/// torchtitan's, whose rate is for training from scratch.
Defaults baseline_recipe(const Settings& settings) {
  const auto [optimizer, epochs, batch_size, lr] = model_of(settings).baseline;
  const bool uses_lora = adapts.holds(settings);
  const bool fine_tunes = uses_lora || !settings.init.empty() || has_weights(settings.model);
  const double fine_tuning_lr = uses_lora ? 5e-4 : 5e-5;
  Defaults defaults = {{"optimizer", optimizer}, {"lr", fine_tunes ? fine_tuning_lr : lr}, {"beta2", 0.95},
                       {"weight-decay", 0.1}, {"clip-norm", 1}, {"schedule", "linear"}, {"warmup", 0.05},
                       {"epochs", fine_tunes ? 3 : epochs}, {"batch-size", batch_size},
                       {"shuffle", true}, {"pack", true}, {"holdout", 0.05}};
  // Frozen weights get no fp32 masters, so this halves their memory.
  if (uses_lora) defaults.emplace_back("half-weights", true);
  return defaults;
}

Defaults plain_recipe(const Settings& settings) {
  return {{"optimizer", "sgd"}, {"lr", 0.01}, {"weight-decay", 0}, {"warmup", 0},
          {"epochs", 1}, {"batch-size", model_of(settings).baseline.batch_size},
          {"shuffle", false}, {"pack", false}, {"holdout", 0}, {"balance-loss", 0}};
}
// clang-format on

/// The run would replace these files, or write through links to them.
void refuse_other_model_in_out(const std::filesystem::path& out) {
  std::error_code ignored;
  const std::filesystem::path folder = weakly_canonical(out, ignored);
  if (out.empty() || exists(config_path(folder), ignored) || exists(checkpoints_path(folder), ignored)) return;
  for (const char* name : {"config.json", "adapter_config.json", "tokenizer.json"}) {
    if (!exists(symlink_status(folder / name, ignored))) continue;
    detail::fail<InputError>("--out: {} holds a model's {}, which the run would replace; choose another folder", out,
                             name);
  }
}

}  // namespace

void add_options(OptionTable& table, Settings& settings) {
  constexpr unsigned in_adapted = in_steps | in_plan;
  LanguageSettings& own = language_of(settings);
  table.section("Language models");
  table
      .add("tokenizer", &own.tokenizer, "DIR", "The folder that has tokenizer.json (default: the model's)", {},
           in_train_eval | in_generate)
      .on_resume = Change::named;
  table
      .add("seq-len", &own.seq_len, "N",
           "Tokens in each sequence (default: 1024, or fewer for a short context or little data; 256 in bench)",
           {.low = 1, .high = 1 << 24}, in_adapted | in_eval)
      .recorded = Recorded::for_scoring;
  table
      .add("pack", &own.pack, "", "Let documents share a sequence without attending to each other", {},
           in_train_eval | in_plan)
      .recorded = Recorded::for_scoring;
  table.add("balance-loss", &own.balance_loss, "X",
            "The coefficient of the experts' balance loss (default: the model's router_aux_loss_coef)", {.high = 1e6},
            in_adapted, {may_have_experts, "a model with experts"});
  table.add("merge", &own.merge, "", "Add a LoRA run's adapters to its base model, and write the whole model", {},
            in_export);

  table.section("Language models: LoRA");
  table.add("lora-rank", &own.lora_rank, "N", "Freeze the model and train adapters of this rank; 0 trains all weights",
            {.high = 1 << 16}, in_adapted);
  table.add("lora-alpha", &own.lora.lora_alpha, "X", "The adapters are scaled by X / rank", limits::positive,
            in_adapted, adapts);
  table.add("lora-dropout", &own.lora.lora_dropout, "X", "The dropout rate of the adapters' inputs", limits::below_one,
            in_adapted, adapts);
  table.add("lora-targets", &own.lora.target_modules, "NAME ...",
            "The layers to adapt, or all-linear (default: q_proj and v_proj, or GPT-2's c_attn)", {}, in_adapted,
            adapts);
  table.add("rslora", &own.lora.use_rslora, "", "Divide by the square root of the rank instead", {}, in_adapted,
            adapts);
}

void check_settings(Settings& settings, const Values& /*given*/) {
  const ModelSource& source = language_of(settings).source;
  if (source.lora && source.weights.empty()) {
    detail::fail<InputError>("{} has no weights for LoRA to adapt; give --model a folder that has them",
                             source.folder.empty() ? settings.model : source.folder.string());
  }
  refuse_other_model_in_out(settings.out);
  // This finds a missing or cut shard before the data is read. A resumed run may no longer have its `--init`.
  const bool is_needed = !source.weights.empty() && !(settings.resume && source.weights == settings.init);
  if (is_needed) dist::check_pretrained(source.config, source.weights);
}

std::vector<Recipe> recipes() { return {{"baseline", baseline_recipe}, {"plain", plain_recipe}}; }

}  // namespace tessera::cli::language
