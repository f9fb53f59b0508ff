// Runs of the decoder, chosen and random, each saved on one layout and resumed on another. The reference is one rank in
// plain eager code, which takes the loss from the whole logits.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <set>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "distributed/pipeline/schedule.h"
#include "nn/init.h"
#include "nn/lora.h"
#include "nn/mixture_of_experts.h"
#include "nn/models/causal_lm.h"
#include "optim/adam.h"
#include "optim/combined.h"
#include "optim/muon.h"
#include "tests/distributed/random_layouts.h"
#include "tests/distributed/ranks.h"
#include "tests/support/paths.h"
#include "tools/trainer/trainer.h"

namespace random_layouts_decoder_test {

using namespace tessera;
using namespace tessera::test::combinations;
using detail::text;
using nn::ModelType;

namespace {

struct DecoderRun {
  nn::CausalLMConfig config;
  /// The first also gives the whole run its seed, precision, batch size, optimizer and clipping.
  std::array<Combination, 2> layouts;
  int64_t tokens = 7;
  bool packs = true;
  bool uses_graphs = false;
  bool uses_muon = false;
  std::string frozen{};
  bool uses_lora = false;
  bool adapts_head = false;  ///< With LoRA.
  double balance_loss = 0;
  /// The layout that takes only one step, to save time.
  std::optional<int> short_leg{};

  const Combination& settings() const { return layouts[0]; }
  int64_t steps_on(int number) const {
    if (short_leg == number) return 1;
    // A graph replays from its third step on, except with experts.
    return uses_graphs && config.num_experts == 0 ? 4 : 2;
  }
  int64_t steps_before(int number) const { return number == 0 ? 0 : steps_on(0); }
};

std::string describe(const DecoderRun& run) {
  const Combination& settings = run.settings();
  return text("{}, batch {} of {} tokens, packed {}, graphs {}, Muon {}, balance loss {}\n", settings.precision.name,
              settings.batch_size, run.tokens, run.packs, run.uses_graphs, run.uses_muon, run.balance_loss) +
         text("frozen '{}', LoRA {}, on the head {}\nfrom {}to {}{}", run.frozen, run.uses_lora, run.adapts_head,
              describe_layout(run.layouts[0]), describe_layout(run.layouts[1]), run.config.to_json());
}

nn::CausalLMConfig small_config(ModelType type, int64_t heads, int64_t key_heads, int64_t layers) {
  return {.model_type = type,
          .vocab_size = 13,
          .hidden_size = 4 * heads,
          .intermediate_size = 3 * heads,
          .num_hidden_layers = layers,
          .num_attention_heads = heads,
          .num_key_value_heads = type == ModelType::gpt2 ? heads : key_heads,
          .max_position_embeddings = 8,
          .tie_word_embeddings = true,
          .initializer_range = 0.2};
}

Combination f64_layout(const dist::MeshOptions& mesh, int zero_stage, bool sequence_parallel = false) {
  return {.mesh = mesh,
          .parallel = {.zero_stage = zero_stage, .sequence_parallel = sequence_parallel, .whole_tensor_size = 0},
          .precision = {"f64", DType::f64, {}, Scaling::none, {1e-8, 1e-8, 1e-8}},
          .batch_size = 4,
          .adam = true,
          .step = {.clip_norm = 0.05}};
}

/// The fewest heads that both layouts can split.
int heads_for(const std::array<Combination, 2>& layouts) {
  const auto ranks = [](const Combination& layout) { return layout.mesh.tensor * layout.mesh.context; };
  return std::max(2, std::lcm(ranks(layouts[0]), ranks(layouts[1])));
}

/// Whether a model that suits both layouts is quick to run.
bool is_small(const std::array<Combination, 2>& layouts) {
  const auto& [first, second] = layouts;
  // A deep model is slow on a layout that has few stages.
  const int64_t layers_per_stage =
      std::max(first.model.depth, second.model.depth) / std::min(first.mesh.pipeline, second.mesh.pipeline);
  return heads_for(layouts) <= 12 && std::lcm(first.mesh.expert, second.mesh.expert) <= 8 && layers_per_stage <= 4;
}

nn::CausalLMConfig draw_config(Dice& dice, ModelType type, const std::array<Combination, 2>& layouts) {
  const int first = layouts[0].mesh.tensor;
  const int second = layouts[1].mesh.tensor;
  const int heads = heads_for(layouts);
  int key_heads = dice.between(1, heads);
  const auto suits = [&](int ranks) { return key_heads % ranks == 0 || ranks % key_heads == 0; };
  while (heads % key_heads != 0 || !suits(first) || !suits(second)) --key_heads;

  nn::CausalLMConfig config =
      small_config(type, heads, key_heads, std::max(layouts[0].model.depth, layouts[1].model.depth));
  // Wide and deep models would otherwise amplify 16-bit rounding.
  config.initializer_range = 0.5 / std::sqrt(config.hidden_size);
  config.tie_word_embeddings = dice.flip();
  if (dice.flip()) config.pad_token_id = 2;
  if (type == ModelType::llama) config.attention_bias = config.mlp_bias = dice.flip();
  if (type != ModelType::gpt2) config.rope_scaling = {static_cast<nn::RopeType>(dice.between(0, 3)), 2};
  // On activations that tensor ranks divide, dropout is not meant to repeat one rank's masks.
  if (first == 1 && second == 1 && dice.flip()) config.attention_dropout = 0.2;
  if (type == ModelType::gpt2) config.embedding_dropout = config.residual_dropout = config.attention_dropout;
  return config;
}

void draw_experts(Dice& dice, DecoderRun& run) {
  nn::CausalLMConfig& config = run.config;
  const int64_t parts = std::lcm(run.layouts[0].mesh.expert, run.layouts[1].mesh.expert);
  config.num_experts = parts * (parts == 1 ? 3 : dice.between(1, parts == 2 ? 2 : 1));
  // Rounding can change which expert comes first, unless there is next to none or a token takes all the experts.
  config.num_experts_per_tok = run.settings().precision.weights == DType::f64 ? dice.between(1, 2) : config.num_experts;
  if (config.model_type == ModelType::qwen3_moe) {
    config.moe_intermediate_size = config.num_attention_heads;
    config.norm_topk_prob = dice.flip();
    if (config.num_hidden_layers > 1 && dice.flip()) config.mlp_only_layers = {0};
  }
  if (dice.flip()) run.balance_loss = 0.5;
}

DecoderRun draw_decoder_run(uint64_t seed, int most_ranks = 8) {
  Dice dice(seed);
  using enum ModelType;
  const bool has_experts = dice.flip();
  const ModelType type =
      has_experts ? dice.pick(std::array{mixtral, qwen3_moe}) : dice.pick(std::array{llama, qwen2, qwen3, gpt2});
  DecoderRun run;
  do {
    for (Combination& layout : run.layouts)
      layout = draw_on_all_axes(dice.between(0, 1 << 30), most_ranks, has_experts);
  } while (!is_small(run.layouts));
  run.config = draw_config(dice, type, run.layouts);
  if (has_experts) draw_experts(dice, run);
  const int parts = std::lcm(run.layouts[0].mesh.context, run.layouts[1].mesh.context);
  if (parts > 1) run.tokens = int64_t{parts} * dice.between(2, 3);
  run.config.max_position_embeddings = run.tokens + 1;

  run.short_leg = dice.between(0, 1);
  run.packs = dice.flip();
  run.uses_graphs = dice.between(0, 3) == 0;
  // Muon blows the smallest parts of a gradient up, and in 16 bits those are rounding errors.
  run.uses_muon = !run.settings().precision.autocast && dice.between(0, 2) == 0;
  if (dice.between(0, 3) == 0) run.frozen = "lm_head";
  run.uses_lora = dice.between(0, 3) == 0;
  run.adapts_head = run.uses_lora && dice.flip();
  for (Combination& layout : run.layouts) {
    if (run.uses_graphs) layout.parallel.offload = false;
    if (dice.between(0, 3) == 0)
      layout.parallel.units = {type == mixtral ? "*.*.*.block_sparse_moe" : "*.*.*.mlp", "lm_head"};
  }
  return run;
}

constexpr int64_t test_batches = 2;

/// The last of an epoch's batches is short. Every other sample has no label.
data::DataLoader make_text_loader(const DecoderRun& run, const dist::ProcessGroup& data, Device device,
                                  int64_t batches = 5) {
  const int64_t batch_size = run.settings().batch_size;
  const Shape shape{batches * batch_size - batch_size / 2, run.tokens};
  Generator generator(run.settings().seed, 1000);
  const auto ids = [&] { return randint(0, run.config.vocab_size, shape, {}, generator); };
  const Tensor labels = where(rand(shape, {}, generator) < 0.6, ids(), -100);
  labels.select(1, 0).fill_(1);
  for (int64_t sample = 0; sample < shape[0]; ++sample) {
    if (sample % batch_size % 2 == 1) labels[sample].fill_(-100);
  }
  std::vector tensors{ids(), labels};
  if (run.packs) {
    const Tensor places = arange(shape[1]);
    tensors.push_back(places - where(rand(shape, {}, generator) < 0.3, places, 0).cummax(1).values);
  }
  return data::DataLoader(
      data::TensorDataset(tensors),
      {.batch_size = batch_size, .shuffle = false, .shard = {data.rank(), data.size()}, .device = device});
}

std::unique_ptr<nn::CausalLM> make_decoder(const DecoderRun& run, uint64_t seed, Device device) {
  manual_seed(run.uses_lora ? run.settings().seed : seed);
  auto model = std::make_unique<nn::CausalLM>(run.config);
  model->to(device);
  model->to(run.settings().precision.weights, {.master_weights = has_half_weights(run.settings().precision)});
  if (!run.frozen.empty()) model->get_submodule(run.frozen).requires_grad_(false);
  if (!run.uses_lora) return model;
  manual_seed(seed);
  nn::LoraOptions lora{.r = 2, .lora_alpha = 2, .lora_dropout = 0.25, .target_modules = {"all-linear"}};
  if (run.adapts_head) {
    lora.target_modules = {run.config.model_type == ModelType::gpt2 ? "c_attn" : "v_proj", "lm_head"};
    // The head would draw other masks for the reference's whole logits than for chunks of them.
    lora.lora_dropout = 0;
  }
  nn::add_lora(*model, lora);
  for (const auto& [name, weights] : model->named_parameters()) {
    if (name.ends_with("lora_B.weight")) nn::init::normal_(weights, 0, 0.1);
  }
  return model;
}

std::unique_ptr<optim::Optimizer> make_decoder_optimizer(const DecoderRun& run, const nn::CausalLM& model) {
  if (!run.uses_muon) return make_optimizer(run.settings(), model);
  std::vector<Tensor> matrices;
  std::vector<Tensor> others;
  for (const auto& [name, parameter] : model.named_parameters()) {
    // With one expert for each token, a router's gradient can be pure rounding error.
    const bool is_hidden = name.find("proj") != std::string::npos || name.find("c_") != std::string::npos ||
                           name.find("experts") != std::string::npos;
    (is_hidden && parameter.dim() == 2 ? matrices : others).push_back(parameter);
  }
  return std::make_unique<optim::Combined>(
      std::vector{optim::part<optim::Muon>(matrices, {.ns_dtype = run.settings().precision.weights}),
                  optim::part<optim::AdamW>(others, {.eps = 1e-3})});
}

train::Task task_of(const DecoderRun& run) {
  train::Task task = train::language_modeling();
  task.balance_loss = run.balance_loss;
  return task;
}

Tensor loss_from_logits(const DecoderRun& run, nn::CausalLM& model, const data::Batch& batch, Reduction reduction) {
  const SamplePositionGuard position(batch.position());
  const AutocastGuard autocast(run.settings().precision.autocast);
  const Tensor logits = model.logits(batch[0], run.packs ? batch[2] : Tensor());
  return cross_entropy(logits.flatten(0, 1), batch[1].flatten(), {.reduction = reduction});
}

optim::LayerScalerOptions decoder_layer_scales(const DecoderRun& run) {
  optim::LayerScalerOptions options = layer_scaler_options(run.settings());
  options.scales = {{run.config.model_type == ModelType::gpt2 ? "transformer.h.0" : "model.layers.0", 128},
                    {"lm_head", 16}};
  return options;
}

/// An automatic scale fits the last step's gradient, so f16 overflows if the next is far larger. The queries' and keys'
/// gradients are next to nothing when only the first tokens of documents have labels.
bool may_skip_steps(const Combination& settings) {
  return settings.precision.scaling == Scaling::layers && settings.automatic_scales &&
         settings.precision.autocast == DType::f16;
}

/// Layer scales change a result only by the steps that they skip, so the reference does without them where it can.
std::unique_ptr<optim::GradScaler> make_reference_scaler(const DecoderRun& run, const nn::CausalLM& model) {
  if (may_skip_steps(run.settings())) return std::make_unique<optim::LayerScaler>(model, decoder_layer_scales(run));
  return std::make_unique<optim::GradScaler>(loss_scaler_options(run.settings()));
}

struct Reference {
  Tensor initial;
  Tensor trained{};
  std::vector<double> losses{};
  std::vector<bool> skipped{};
  double test_loss = 0;
};

Reference train_one_rank(const DecoderRun& run) {
  const auto model = make_decoder(run, run.settings().seed, test::device());
  const auto optimizer = make_decoder_optimizer(run, *model);
  const auto scaler = make_reference_scaler(run, *model);
  data::DataLoader loader = make_text_loader(run, {}, test::device());
  Reference reference{.initial = all_weights(*model)};
  while (loader.step() < run.steps_on(0) + run.steps_on(1)) {
    optimizer->zero_grad();
    const data::Batch batch = loader.next();
    std::optional<nn::BalanceLoss> balance;
    if (run.balance_loss != 0) balance.emplace(*model, task_of(run).token_mask(batch));
    Tensor loss = loss_from_logits(run, *model, batch, Reduction::mean);
    if (balance) loss = loss + run.balance_loss * balance->value();
    scaler->backward(loss);
    const bool skipped = scaler->step(*optimizer, run.settings().step).skipped.item<bool>();
    // The first step must count, or there might be no update to compare.
    if (reference.skipped.empty() || !may_skip_steps(run.settings())) REQUIRE_FALSE(skipped);
    scaler->update();
    reference.skipped.push_back(skipped);
    reference.losses.push_back(loss.item<double>());
  }
  reference.trained = all_weights(*model);

  const NoGradGuard no_grad;
  model->eval();
  double labels = 0;
  for (const data::Batch& batch : make_text_loader(run, {}, test::device(), test_batches)) {
    reference.test_loss += loss_from_logits(run, *model, batch, Reduction::sum).item<double>();
    labels += (batch[1] != -100).sum().item<double>();
  }
  reference.test_loss /= labels;
  return reference;
}

struct LossLog : train::Callback {
  void on_step(const train::StepReport& report) override {
    losses.push_back(report.loss);
    skipped.push_back(report.skipped);
  }
  std::vector<double> losses;
  std::vector<bool> skipped;
};

train::TrainerOptions leg_options(const DecoderRun& run, int number, const std::filesystem::path& folder) {
  const Combination& settings = run.settings();
  train::TrainerOptions options{.steps = run.steps_before(number) + run.steps_on(number),
                                .micro_batch_size = run.layouts.at(number).micro_batch_size,
                                .clip_norm = settings.step.clip_norm,
                                .clip_per_group = settings.step.clip_per_group,
                                .precision = trainer_precision(settings.precision),
                                .half_weights = has_half_weights(settings.precision),
                                .loss_scaler = loss_scaler_options(settings),
                                .recompute = run.layouts.at(number).recomputes,
                                .checkpoints = {.folder = folder, .best_metric = "perplexity"},
                                .mode = run.uses_graphs ? train::Mode::graph : train::Mode::eager};
  if (settings.precision.scaling == Scaling::layers) options.layer_scaler = decoder_layer_scales(run);
  return options;
}

/// The second leg starts from other weights, so it has only the checkpoint to go by.
void check_leg(const DecoderRun& run, int number, const Reference& reference, const dist::ProcessGroup& group,
               const std::filesystem::path& folder) {
  const Combination& layout = run.layouts.at(number);
  const Bounds& bounds = run.settings().precision.bounds;
  const dist::Mesh mesh(group, layout.mesh);
  const auto model = make_decoder(run, run.settings().seed + number, group.device());
  dist::Parallel parallel = dist::parallelize(*model, mesh, layout.parallel);
  const auto optimizer = make_decoder_optimizer(run, *model);
  data::DataLoader loader = make_text_loader(run, mesh.data(), group.device());
  data::DataLoader test_loader = make_text_loader(run, mesh.data(), group.device(), test_batches);
  LossLog log;
  train::Trainer trainer(parallel, *optimizer, task_of(run), leg_options(run, number, folder));
  trainer.add_callback(log);
  RANK_REQUIRE(trainer.resume().has_value() == (number > 0));
  const train::FitResult result = number == 0 ? trainer.fit(loader) : trainer.fit(loader, test_loader);
  test::expect_match(from_vector(log.losses),
                     from_vector(reference.losses).narrow(0, run.steps_before(number), run.steps_on(number)),
                     bounds.loss, number == 0 ? "the losses before the save" : "the losses after the resume");
  RANK_REQUIRE(
      std::equal(log.skipped.begin(), log.skipped.end(), reference.skipped.begin() + run.steps_before(number)));
  if (number == 0) return;

  test::expect_match(all_weights(*model) - reference.initial, reference.trained - reference.initial, bounds.update,
                     "the update");
  const train::Evaluation scores = result.evaluation.value_or(train::Evaluation());
  test::expect_match(from_vector(std::vector{scores.loss, std::log(scores.metrics.at("perplexity"))}),
                     from_vector(std::vector(2, reference.test_loss)), bounds.loss, "the loss and the perplexity");
}

void check_legs(const DecoderRun& run) {
  const Reference reference = train_one_rank(run);
  const test::TempDir temp;
  for (const int number : {0, 1}) {
    test::on_ranks(run.layouts.at(number).ranks(), [&](dist::ProcessGroup& group) {
      check_leg(run, number, reference, group, test::shared_path(group, temp.path()));
    });
  }
}

void check_decoder_run(const DecoderRun& run) {
  INFO(describe(run));
  check_legs(run);
}

/// Gives the model a size that the first layout cannot split, if that splits any. The run must then be refused.
bool check_refusal(DecoderRun run) {
  const Combination& layout = run.layouts[0];
  if (layout.mesh.expert > 1) {
    ++run.config.num_experts;
  } else if (layout.mesh.context > 1) {
    ++run.tokens;
  } else if (layout.mesh.pipeline > 1) {
    run.config.num_hidden_layers = layout.mesh.pipeline - 1;
    run.config.mlp_only_layers.clear();
  } else if (layout.mesh.tensor > 1) {
    ++run.config.intermediate_size;
    if (run.config.moe_intermediate_size) ++*run.config.moe_intermediate_size;
  } else {
    return false;
  }
  const test::TempDir temp;
  const auto start = [&](dist::ProcessGroup& group) { check_leg(run, 0, {}, group, temp.path()); };
  CHECK_THROWS_AS(test::on_ranks(layout.ranks(), start), InputError);
  return true;
}

std::set<std::string> features_of(const DecoderRun& run) {
  std::set<std::string> features;
  const auto note = [&](bool holds, const std::string& name) {
    if (holds) features.insert(name);
  };
  for (const Combination& layout : run.layouts) {
    const dist::MeshOptions& mesh = layout.mesh;
    note(mesh.data > 1, "axis: data");
    note(mesh.tensor > 1, "axis: tensor");
    note(mesh.pipeline > 1, "axis: pipeline");
    note(mesh.context > 1, "axis: context");
    note(mesh.expert > 1, "axis: expert");
    note(std::min({mesh.data, mesh.tensor, mesh.pipeline, mesh.context, mesh.expert}) > 1, "axis: all five at once");
    note(mesh.pipeline > 1, text("schedule: {}", detail::traits_of(layout.parallel.pipeline.schedule).name));
    note(mesh.data * mesh.context > 1, text("ZeRO stage {}", layout.parallel.zero_stage));
    note(mesh.tensor > 1 && layout.parallel.sequence_parallel, "sequence parallelism");
    note(layout.parallel.offload, "offload");
    note(layout.recomputes, "recomputation");
  }
  note(run.settings().precision.autocast.has_value(), "mixed precision");
  note(run.config.num_experts > 0, "mixture of experts");
  note(run.balance_loss != 0, "balance loss");
  note(run.packs, "packed documents");
  note(run.uses_graphs, "graph mode");
  note(run.uses_muon, "Muon");
  note(run.uses_lora, "LoRA");
  return features;
}

}  // namespace

TEST_CASE("Decoder: (2, 2, 2) with ZeRO-3 and a replicated key head matches one rank", "[ranks]") {
  check_decoder_run({.config = small_config(ModelType::llama, 4, 1, 2),
                     .layouts = {f64_layout({2, 2, 2}, 3), f64_layout({1, 4, 1}, 0, true)},
                     .uses_graphs = GENERATE(false, true)});
}

TEST_CASE("Decoder: every model type matches one rank with sequence parallelism and recomputation", "[ranks][heavy]") {
  DecoderRun run{.config = small_config(GENERATE(ModelType::qwen2, ModelType::qwen3, ModelType::gpt2), 4, 2, 3),
                 .layouts = {f64_layout({2, 4, 1}, 2, true), f64_layout({1, 2, 3}, 0)}};
  run.config.tie_word_embeddings = run.config.model_type != ModelType::qwen2;
  run.layouts[0].recomputes = true;
  run.layouts[1].micro_batch_size = 1;
  check_decoder_run(run);
}

TEST_CASE("Decoder: LoRA matches one rank where key heads are replicated", "[ranks][heavy]") {
  check_decoder_run({.config = small_config(ModelType::llama, 4, 2, 2),
                     .layouts = {f64_layout({2, 4, 1}, 3, true), f64_layout({2, 2, 2}, 1)},
                     .uses_graphs = true,
                     .uses_lora = true});
}

TEST_CASE("Decoder: LoRA on the head matches one rank", "[ranks][heavy]") {
  DecoderRun run{.config = small_config(ModelType::llama, 4, 1, 2),
                 .layouts = {f64_layout({2, 2, 2}, 3, true), f64_layout({1, 4, 1}, 0)},
                 .uses_lora = true,
                 .adapts_head = true};
  run.config.tie_word_embeddings = GENERATE(false, true);
  check_decoder_run(run);
}

TEST_CASE("Decoder: Muon matches one rank where key heads are replicated", "[ranks][heavy]") {
  check_decoder_run({.config = small_config(ModelType::llama, 4, 2, 1),
                     .layouts = {f64_layout({2, 4, 1}, 1), f64_layout({1, 4, 1}, 0)},
                     .uses_muon = true});
}

TEST_CASE("Decoder: context ranks match one rank, also where they outnumber the key heads", "[ranks]") {
  DecoderRun run{.config = small_config(ModelType::llama, 6, 2, 2),
                 .layouts = {f64_layout({1, 1, 1, 6}, 3), f64_layout({2, 1, 1, 3}, 1)},
                 .tokens = 12};
  run.config.attention_dropout = 0.2;
  check_decoder_run(run);
}

TEST_CASE("Decoder: nine heads and three key heads match one rank on nine and on three context ranks") {
  check_decoder_run({.config = small_config(ModelType::llama, 9, 3, 1),
                     .layouts = {f64_layout({1, 1, 1, 9}, 2), f64_layout({1, 3, 1, 3}, 0, true)},
                     .tokens = 18});
}

TEST_CASE("Decoder: context ranks match one rank in a pipeline, with tensor ranks and LoRA", "[ranks][heavy]") {
  DecoderRun run{.config = small_config(GENERATE(ModelType::qwen3, ModelType::gpt2), 4, 2, 2),
                 .layouts = {f64_layout({1, 2, 2, 2}, 3, true), f64_layout({2, 2, 1, 2}, 0)},
                 .tokens = 8,
                 .packs = false,
                 .uses_graphs = true,
                 .uses_lora = true};
  run.adapts_head = run.config.model_type == ModelType::gpt2;
  run.layouts[0].recomputes = true;
  check_decoder_run(run);
}

TEST_CASE("Decoder: context ranks match one rank with experts and the balance loss", "[ranks]") {
  DecoderRun run{.config = small_config(ModelType::mixtral, 2, 1, 2),
                 .layouts = {f64_layout({1, 1, 1, 2, 2}, 3), f64_layout({1, 1, 2, 2}, 1)},
                 .tokens = 6,
                 .packs = false,
                 .balance_loss = 0.5};
  run.config.num_experts = 4;
  run.layouts[0].micro_batch_size = 3;
  check_decoder_run(run);
}

TEST_CASE("Decoder: context ranks match one rank where a tensor rank is left without tokens", "[ranks]") {
  check_decoder_run({.config = small_config(ModelType::llama, 8, 2, 1),
                     .layouts = {f64_layout({1, 4, 1, 2}, 0, true), f64_layout({1, 1, 1}, 0)},
                     .tokens = 6});
}

TEST_CASE("Decoder: layouts skip the steps that overflow an automatic scale on one rank") {
  // These runs' first batches have labels only on the first tokens of documents.
  const DecoderRun run = draw_decoder_run(GENERATE(242, 2925));
  REQUIRE(may_skip_steps(run.settings()));
  check_decoder_run(run);
}

TEST_CASE("Decoder: dropout in an adapter on the head is the same on context ranks", "[ranks]") {
  const DecoderRun run{
      .config = small_config(ModelType::llama, 4, 2, 1), .layouts = {f64_layout({1, 1, 1, 4}, 3)}, .tokens = 36};
  const auto loss_on = [&](const dist::Mesh& mesh) {
    const auto model = make_decoder(run, 0, mesh.all().device());
    nn::add_lora(*model, {.r = 2, .lora_dropout = 0.5, .target_modules = {"lm_head"}});
    nn::init::normal_(model->get_parameter("lm_head.lora_B.weight"), 0, 1);
    dist::Parallel parallel = dist::parallelize(*model, mesh, run.layouts[0].parallel);
    const train::Task task = train::language_modeling();
    const Tensor loss = parallel.forward_backward(make_text_loader(run, {}, mesh.all().device()).next(), task.loss,
                                                  {.loss_terms = task.loss_terms, .side_inputs = task.side_inputs});
    return cat({loss.reshape({1}), parallel.full_grad(model->get_parameter("lm_head.lora_A.weight")).flatten()}).cpu();
  };
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    const Tensor alone = loss_on(dist::Mesh(group.subgroup({group.rank()})));
    test::expect_match(loss_on(dist::Mesh(group, run.layouts[0].mesh)), alone, 1e-8);
  });
}

TEST_CASE("Decoder: random runs that resume on another layout match one rank", "[ranks][heavy]") {
  const int seed = GENERATE(range(0, 16));
  CAPTURE(seed);
  check_decoder_run(draw_decoder_run(seed));
}

TEST_CASE("3000 random runs on all five axes match one rank", "[.slow]") {
  const std::pair<int, int> seeds = slow_seeds("100 3100");
  std::map<std::string, int> counts;
  int matched = 0;
  int refused = 0;
  for (int seed = seeds.first; seed < seeds.second; ++seed) {
    // All five axes at once take 16 ranks.
    const DecoderRun run = draw_decoder_run(seed, seed % 16 == 0 ? 16 : 8);
    for (const std::string& feature : features_of(run)) ++counts[feature];
    try {
      check_legs(run);
      ++matched;
    } catch (const std::exception& error) {
      FAIL_CHECK(text("seed {}: {}\n{}", seed, error.what(), describe(run)));
    }
    if (seed % 10 == 0 && check_refusal(run)) ++refused;
  }
  std::cout << text("{} of {} runs matched one rank, and {} impossible variants had to be refused. The runs drew:\n",
                    matched, seeds.second - seeds.first, refused);
  for (const auto& [feature, count] : counts) std::cout << text("{:>6}  {}\n", count, feature);
  CHECK(matched == seeds.second - seeds.first);
}

}  // namespace random_layouts_decoder_test
