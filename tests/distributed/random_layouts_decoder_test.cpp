// Runs of the decoder, chosen and random, each saved on one layout and resumed on another. The reference is one rank in
// plain eager code, which takes the loss from the whole logits.

#include <cmath>
#include <numeric>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "nn/init.h"
#include "nn/lora.h"
#include "nn/models/causal_lm.h"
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

  const Combination& settings() const { return layouts[0]; }
  /// A graph replays from its third step on.
  int64_t steps_per_layout() const { return uses_graphs ? 4 : 2; }
};

std::string describe(const DecoderRun& run) {
  const Combination& settings = run.settings();
  return text(
      "seed {}: {}, batch {} of {} tokens, packed {}, graphs {}, frozen '{}', LoRA {}, on the head {}\nfrom {}to {}{}",
      settings.seed, settings.precision.name, settings.batch_size, run.tokens, run.packs, run.uses_graphs, run.frozen,
      run.uses_lora, run.adapts_head, describe_layout(run.layouts[0]), describe_layout(run.layouts[1]),
      run.config.to_json());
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

DecoderRun draw_decoder_run(uint64_t seed, int most_ranks = 8) {
  Dice dice(seed);
  DecoderRun run;
  const auto heads_for = [](const Combination& layout) { return layout.mesh.tensor * layout.mesh.context; };
  int heads = 0;
  do {
    for (Combination& layout : run.layouts) layout = draw_on_all_axes(dice.between(0, 1 << 30), most_ranks);
    heads = std::max(2, std::lcm(heads_for(run.layouts[0]), heads_for(run.layouts[1])));
  } while (heads > 12);
  const int first = run.layouts[0].mesh.tensor;
  const int second = run.layouts[1].mesh.tensor;
  int key_heads = dice.between(1, heads);
  const auto suits = [&](int ranks) { return key_heads % ranks == 0 || ranks % key_heads == 0; };
  while (heads % key_heads != 0 || !suits(first) || !suits(second)) --key_heads;

  nn::CausalLMConfig& config = run.config;
  config = small_config(static_cast<ModelType>(dice.between(0, 3)), heads, key_heads,
                        std::max(run.layouts[0].model.depth, run.layouts[1].model.depth));
  const int parts = std::lcm(run.layouts[0].mesh.context, run.layouts[1].mesh.context);
  if (parts > 1) run.tokens = int64_t{parts} * dice.between(2, 3);
  config.max_position_embeddings = run.tokens + 1;
  // Wide and deep models would otherwise amplify 16-bit rounding.
  config.initializer_range = 0.5 / std::sqrt(config.hidden_size);
  config.tie_word_embeddings = dice.flip();
  if (dice.flip()) config.pad_token_id = 2;
  if (config.model_type == ModelType::llama) config.attention_bias = config.mlp_bias = dice.flip();
  if (config.model_type != ModelType::gpt2) config.rope_scaling = {static_cast<nn::RopeType>(dice.between(0, 3)), 2};
  // On activations that tensor ranks divide, dropout is not meant to repeat one rank's masks.
  if (first == 1 && second == 1 && dice.flip()) config.attention_dropout = 0.2;
  if (config.model_type == ModelType::gpt2)
    config.embedding_dropout = config.residual_dropout = config.attention_dropout;

  run.packs = dice.flip();
  run.uses_graphs = dice.between(0, 3) == 0;
  if (dice.between(0, 3) == 0) run.frozen = "lm_head";
  run.uses_lora = dice.between(0, 2) == 0;
  run.adapts_head = run.uses_lora && dice.flip();
  for (Combination& layout : run.layouts) {
    if (run.uses_graphs) layout.parallel.offload = false;
  }
  return run;
}

/// An epoch is four whole batches and a short one. Every other sample has no label.
data::DataLoader make_text_loader(const DecoderRun& run, const dist::ProcessGroup& data, Device device) {
  const int64_t batch_size = run.settings().batch_size;
  const Shape shape{5 * batch_size - batch_size / 2, run.tokens};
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
  std::vector<Tensor> matrices = model.get_submodule("model.layers").parameters();
  std::erase_if(matrices, [](const Tensor& parameter) { return parameter.dim() != 2; });
  return std::make_unique<optim::Muon>(matrices);
}

Tensor loss_from_logits(const DecoderRun& run, nn::CausalLM& model, const data::Batch& batch, Reduction reduction) {
  const SamplePositionGuard position(batch.position());
  const AutocastGuard autocast(run.settings().precision.autocast);
  const Tensor logits = model.logits(batch[0], run.packs ? batch[2] : Tensor());
  return cross_entropy(logits.flatten(0, 1), batch[1].flatten(), {.reduction = reduction});
}

struct Reference {
  Tensor initial;
  Tensor trained{};
  std::vector<double> losses{};
  double test_loss = 0;
};

Reference train_one_rank(const DecoderRun& run) {
  const auto model = make_decoder(run, run.settings().seed, test::device());
  const auto optimizer = make_decoder_optimizer(run, *model);
  optim::GradScaler scaler(loss_scaler_options(run.settings()));
  data::DataLoader loader = make_text_loader(run, {}, test::device());
  Reference reference{.initial = all_weights(*model)};
  while (loader.step() < 2 * run.steps_per_layout()) {
    optimizer->zero_grad();
    const Tensor loss = loss_from_logits(run, *model, loader.next(), Reduction::mean);
    scaler.backward(loss);
    REQUIRE_FALSE(scaler.step(*optimizer, run.settings().step).skipped.item<bool>());
    scaler.update();
    reference.losses.push_back(loss.item<double>());
  }
  reference.trained = all_weights(*model);

  const NoGradGuard no_grad;
  model->eval();
  double labels = 0;
  for (const data::Batch& batch : make_text_loader(run, {}, test::device())) {
    reference.test_loss += loss_from_logits(run, *model, batch, Reduction::sum).item<double>();
    labels += (batch[1] != -100).sum().item<double>();
  }
  reference.test_loss /= labels;
  return reference;
}

struct LossLog : train::Callback {
  void on_step(const train::StepReport& report) override { losses.push_back(report.loss); }
  std::vector<double> losses;
};

train::TrainerOptions leg_options(const DecoderRun& run, int number, const std::filesystem::path& folder) {
  const Combination& settings = run.settings();
  train::TrainerOptions options{.steps = (number + 1) * run.steps_per_layout(),
                                .micro_batch_size = run.layouts.at(number).micro_batch_size,
                                .clip_norm = settings.step.clip_norm,
                                .clip_per_group = settings.step.clip_per_group,
                                .precision = trainer_precision(settings.precision),
                                .half_weights = has_half_weights(settings.precision),
                                .loss_scaler = loss_scaler_options(settings),
                                .recompute = run.layouts.at(number).recomputes,
                                .checkpoints = {.folder = folder, .best_metric = "perplexity"},
                                .mode = run.uses_graphs ? train::Mode::graph : train::Mode::eager};
  if (settings.precision.scaling == Scaling::layers) {
    options.layer_scaler = layer_scaler_options(settings);
    options.layer_scaler.scales = {
        {run.config.model_type == ModelType::gpt2 ? "transformer.h.0" : "model.layers.0", 128}, {"lm_head", 16}};
  }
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
  data::DataLoader test_loader = make_text_loader(run, mesh.data(), group.device());
  LossLog log;
  train::Trainer trainer(parallel, *optimizer, train::language_modeling(), leg_options(run, number, folder));
  trainer.add_callback(log);
  RANK_REQUIRE(trainer.resume().has_value() == (number > 0));
  const train::FitResult result = number == 0 ? trainer.fit(loader) : trainer.fit(loader, test_loader);
  test::expect_match(from_vector(log.losses), from_vector(reference.losses).chunk(2).at(number), bounds.loss,
                     "the losses");
  if (number == 0) return;

  test::expect_match(all_weights(*model) - reference.initial, reference.trained - reference.initial, bounds.update,
                     "the update");
  const train::Evaluation scores = result.evaluation.value_or(train::Evaluation());
  test::expect_match(from_vector(std::vector{scores.loss, std::log(scores.metrics.at("perplexity"))}),
                     from_vector(std::vector(2, reference.test_loss)), bounds.loss, "the loss and the perplexity");
}

void check_decoder_run(const DecoderRun& run) {
  INFO(describe(run));
  const Reference reference = train_one_rank(run);
  const test::TempDir temp;
  for (const int number : {0, 1}) {
    INFO((number == 0 ? "before the save" : "after the resume"));
    test::on_ranks(run.layouts.at(number).ranks(), [&](dist::ProcessGroup& group) {
      check_leg(run, number, reference, group, test::shared_path(group, temp.path()));
    });
  }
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
  check_decoder_run(draw_decoder_run(GENERATE(range(0, 16))));
}

TEST_CASE("Decoder: 60 more random runs match one rank", "[.slow]") {
  check_decoder_run(draw_decoder_run(GENERATE(range(100, 160))));
}

}  // namespace random_layouts_decoder_test
