#include "tools/cli/language/language.h"

#include "autograd/ops/creation.h"
#include "tools/cli/language/export.h"
#include "tools/cli/language/model.h"
#include "tools/cli/language/options.h"
#include "tools/cli/language/text_data.h"
#include "tools/cli/language/weights.h"
#include "tools/cli/options/words.h"
#include "tools/cli/report/html.h"

namespace tessera::cli::language {
namespace {

Model decoder_entry(const char* name) {
  return {.name = name,
          .head = "lm_head",
          .baseline = {"adamw", 1, 8, 8e-4},
          .not_decayed = {"model.embed_tokens.weight", "transformer.wte.weight", "transformer.wpe.weight"}};
}

train::Task make_task(nn::Module& /*model*/, const Settings& settings) {
  const nn::CausalLMConfig& config = model_config(settings);
  train::Task task = train::language_modeling();
  if (config.has_experts())
    task.balance_loss = language_of(settings).balance_loss.value_or(config.router_aux_loss_coef);
  return task;
}

std::optional<int64_t> tokens_per_sample(const Settings& settings) { return seq_len_of(settings); }

data::Batch meta_batch(const Settings& settings, int64_t size, DType /*dtype*/) {
  data::Batch batch;
  for (int count = language_of(settings).pack ? 3 : 2; count > 0; --count) {
    batch.tensors.push_back(empty({size, seq_len_of(settings)}, {.dtype = DType::i64, .device = Device::meta()}));
  }
  return batch;
}

data::Batch random_batch(const Settings& settings, Device device) {
  const auto ids = [&] {
    return randint(0, model_config(settings).vocab_size, {settings.batch_size, seq_len_of(settings)},
                   {.device = device});
  };
  return {.tensors = {ids(), ids()}, .global_size = settings.batch_size};
}

/// A folder's config.json is read by `read_model`, and sets no option.
Values no_published_values(const std::filesystem::path& /*weights_file*/, const Values& /*given*/) { return {}; }

std::string report_section(Settings& settings) {
  const ModelSource& source = language_of(settings).source;
  const nn::CausalLMConfig& config = source.config;
  std::string about =
      detail::text("A {} model with {} layers of width {} and a vocabulary of {}", to_string(config.model_type),
                   config.num_hidden_layers, config.hidden_size, config.vocab_size);
  if (config.has_experts()) {
    about += detail::text(", whose tokens each use {} of {} experts", config.num_experts_per_tok, config.num_experts);
  }
  if (source.lora) about += detail::text(", from {}, with LoRA of rank {}", source.folder, source.lora->r);
  about += detail::text(". It was trained on {}, in sequences of {} tokens.", join(recorded_data(settings).files, ", "),
                        seq_len_of(settings));
  return "<p>" + escaped(about) + "</p>";
}

}  // namespace

const Workload& workload() {
  static const Model llama = decoder_entry("llama");
  static const Model from_folder = decoder_entry("DIR");
  static const Workload text{
      .kind = "language models",
      .unit = "sequences",
      .models = {&llama},
      .recipes = recipes(),
      .metrics = {{"perplexity", "Perplexity", "Perplexity"}},
      .best_metric = "loss",
      .datasets = {},
      .data_help = "files of text, JSON Lines of texts or chats, and llm.c's or Megatron's token files",
      .defaults = {{"eval-batch-size", 8}},
      .bench_defaults = {{"seq-len", 256}},
      .adapts_batch = true,
      .folders = {.model = &from_folder,
                  .holds_model = holds_model,
                  .export_model = export_model,
                  .side_files = {"config.json", "adapter_config.json", "generation_config.json", "tokenizer.json",
                                 "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
                                 "merges.txt", "chat_template.jinja"}},
      .add_options = add_options,
      .read_model = read_model,
      .check_settings = check_settings,
      .make_model = make_model,
      .make_task = make_task,
      .tokens_per_sample = tokens_per_sample,
      .meta_batch = meta_batch,
      .random_batch = random_batch,
      .open_data = open_data,
      .open_test_data = open_test_data,
      .weights_metadata = run_metadata,
      .published_values = no_published_values,
      .load_weights = load_weights,
      .load_initial_weights = load_initial_weights,
      .save_weights = save_weights,
      .export_onnx = refuse_onnx,
      .report_section = report_section,
      .report_style = ""};
  return text;
}

}  // namespace tessera::cli::language
