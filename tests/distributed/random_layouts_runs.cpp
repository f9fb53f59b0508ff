#include "tests/distributed/random_layouts_runs.h"

#include <fmt/ranges.h>

#include <numeric>
#include <utility>

#include "autograd/grad.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "nn/containers.h"
#include "nn/init.h"
#include "nn/recurrent.h"
#include "nn/transformer.h"

namespace tessera::test::combinations {
namespace {

using detail::text;

constexpr int64_t vocabulary = 11;
constexpr int64_t tokens = 5;

/// A plain backward cannot run a pipeline.
Combination draw_layout(Dice& dice, Loop loop) {
  Combination layout;
  do {
    layout = draw(dice.between(0, 1 << 30));
  } while (loop == Loop::plain_backward && layout.mesh.pipeline > 1);
  return layout;
}

ModelTraits draw_traits(Dice& dice, const std::array<Combination, 2>& layouts) {
  ModelTraits traits{.heads = std::max(2, std::lcm(layouts[0].mesh.tensor, layouts[1].mesh.tensor)),
                     .depth = std::max({int64_t{2}, layouts[0].model.depth, layouts[1].model.depth})};
  traits.ties_head = dice.flip();
  traits.ties_blocks = dice.between(0, 2) == 0;
  if (dice.between(0, 2) == 0) {
    const int first = dice.between(0, static_cast<int>(traits.depth) - 2);
    traits.shared_block = {first, dice.between(first + 1, static_cast<int>(traits.depth) - 1)};
  }
  for (const char* name : {"words", "blocks.0.attn", "blocks.0.mlp"}) {
    if (dice.between(0, 4) == 0) traits.frozen.emplace_back(name);
  }
  traits.has_unused = dice.flip();
  traits.has_buffers = dice.flip();
  traits.has_batch_norm = dice.between(0, 4) == 0;
  traits.dropout = dice.flip() ? 0.2 : 0;
  traits.drop_path = dice.flip() ? 0.2 : 0;
  // On activations that tensor ranks divide, dropout is not meant to repeat one rank's masks.
  if (layouts[0].mesh.tensor == 1 && layouts[1].mesh.tensor == 1) traits.block_dropout = traits.dropout;
  return traits;
}

nn::LoraOptions draw_lora(Dice& dice) {
  using Names = std::vector<std::string>;
  return {.r = dice.between(1, 3),
          .lora_alpha = 2,
          .lora_dropout = dice.flip() ? 0.25 : 0,
          .target_modules = dice.pick(std::array{Names{"all-linear"}, Names{"qkv", "fc2"}, Names{"proj", "head"}}),
          .use_rslora = dice.flip()};
}

std::string describe(const std::optional<nn::LoraOptions>& lora) {
  if (!lora) return "no LoRA";
  return fmt::format("LoRA of rank {} with dropout {} on {}", lora->r, lora->lora_dropout, lora->target_modules);
}

}  // namespace

RandomRun draw_run(uint64_t seed) {
  Dice dice(seed);
  RandomRun run{.seed = seed, .loop = static_cast<Loop>(dice.between(0, 2))};
  for (Combination& layout : run.layouts) layout = draw_layout(dice, run.loop);
  run.model = draw_traits(dice, run.layouts);
  run.ignores_labels = dice.flip();
  run.splits_vocabulary = dice.flip();
  run.uses_graphs = run.loop == Loop::trainer && dice.between(0, 3) == 0;
  run.saved_step = dice.between(1, 3);
  run.penalizes_gradient = dice.between(0, 2) == 0;
  run.model.recurrence = dice.pick(std::array{Recurrence::none, Recurrence::none, Recurrence::lstm, Recurrence::gru});
  run.model.uses_indexing = dice.flip();
  run.layouts[0].rmsprop = dice.between(0, 3) == 0;
  if (dice.between(0, 2) == 0) run.model.lora = draw_lora(dice);
  for (Combination& layout : run.layouts) {
    // The schedules that put off the weights' gradients have as many chunks as these.
    using enum dist::PipelineSchedule;
    dist::PipelineSchedule& schedule = layout.parallel.pipeline.schedule;
    if (schedule != gpipe && dice.flip()) schedule = schedule == interleaved ? zbv : zero_bubble;
    if (run.uses_graphs) layout.parallel.offload = false;
    if (!run.model.has_batch_norm) continue;
    // BatchNorm is promised to match one rank only when it sees the whole batch at once.
    layout.parallel.sync_batch_norm = true;
    layout.micro_batch_size = run.settings().batch_size;
  }
  return run;
}

std::string describe(const RandomRun& run) {
  const ModelTraits& model = run.model;
  const Combination& settings = run.settings();
  std::string frozen;
  for (const std::string& name : model.frozen) frozen += ' ' + name;
  const auto [first, second] = model.shared_block.value_or(std::pair(0, 0));
  return text("seed {}: {}, graphs {}, {}, batch {}, {}, clip {}, ignored labels {}, saved at step {}\n", run.seed,
              std::array{"Trainer", "forward_backward", "plain backward"}.at(static_cast<size_t>(run.loop)),
              run.uses_graphs, settings.precision.name, settings.batch_size, settings.adam ? "AdamW" : "SGD",
              settings.step.clip_norm.value_or(0), run.ignores_labels, run.saved_step) +
         text("depth {}, heads {}, tied head {}, tied blocks {}, block {} is block {}, frozen:{}\n", model.depth,
              model.heads, model.ties_head, model.ties_blocks, second, first, frozen) +
         text("unused {}, buffers {}, BatchNorm {}, dropout {} and {}, drop path {}, split vocabulary {}, penalty {}\n",
              model.has_unused, model.has_buffers, model.has_batch_norm, model.dropout, model.block_dropout,
              model.drop_path, run.splits_vocabulary, run.penalizes_gradient) +
         text("recurrence {}, indexing {}, RMSprop {}, {}\n",
              std::array{"none", "LSTM", "GRU"}.at(static_cast<size_t>(model.recurrence)), model.uses_indexing,
              settings.rmsprop, describe(model.lora)) +
         "from " + describe_layout(run.layouts[0]) + "to " + describe_layout(run.layouts[1]);
}

TokenModel::TokenModel(const RandomRun& run, uint64_t seed, Device device) {
  manual_seed(run.model.lora ? run.seed : seed);
  const bool has_stages = run.layouts[0].mesh.pipeline > 1 || run.layouts[1].mesh.pipeline > 1;
  // Under LoRA, the embedding has no gradient.
  if (run.penalizes_gradient) penalized_ = has_stages || run.model.lora ? Place::head : Place::embedding;
  const int64_t width = std::max<int64_t>(4, 2 * run.model.heads) * (run.model.heads < 4 ? 2 : 1);
  add_embedding(run.model, width);
  add_mixing(run.model, width);
  add_blocks(run.model, width);
  add_head(run.model, width);
  to(device);
  const DType dtype = run.settings().precision.weights;
  to(dtype, {.master_weights = dtype == DType::f16 || dtype == DType::bf16});
  for (const std::string& name : run.model.frozen) get_submodule(name).requires_grad_(false);
  if (!run.model.lora) return;
  manual_seed(seed);
  nn::add_lora(*this, *run.model.lora);
  for (const auto& [name, weights] : named_parameters()) {
    if (name.ends_with("lora_B.weight")) nn::init::normal_(weights, 0, 0.1);
  }
}

void TokenModel::add_embedding(const ModelTraits& traits, int64_t width) {
  nn::Embedding& words = add<nn::Embedding>("words", vocabulary, width);
  Tensor& places = parameter("places", Shape{tokens, width});
  nn::init::normal_(words.weight, 0, 0.3);
  nn::init::normal_(places, 0, 0.3);
  const auto embed = [this, &words, &places, rate = traits.dropout](const Tensor& x) {
    return dropout(watch(Place::embedding, words(x) + places), rate, is_training());
  };
  add_segment({"words", "places"}, embed, /*is_layer=*/false);
  if (!traits.has_batch_norm) return;
  nn::BatchNorm& norm = add<nn::BatchNorm>("batch_norm", width);
  add_segment({"batch_norm"}, [&norm](const Tensor& x) { return norm(x.transpose(1, 2)).transpose(1, 2); }, false);
}

void TokenModel::add_mixing(const ModelTraits& traits, int64_t width) {
  if (traits.recurrence == Recurrence::lstm) {
    nn::LSTM& lstm = add<nn::LSTM>("rnn", width, width / 2, {.batch_first = true, .bidirectional = true});
    add_segment({"rnn"}, [&lstm](const Tensor& x) { return x + std::get<0>(lstm(x)); }, /*is_layer=*/false);
  }
  if (traits.recurrence == Recurrence::gru) {
    nn::GRU& gru = add<nn::GRU>("rnn", width, width, {.num_layers = 2, .batch_first = true, .dropout = traits.dropout});
    add_segment({"rnn"}, [&gru](const Tensor& x) { return x + std::get<0>(gru(x)); }, /*is_layer=*/false);
  }
  if (!traits.uses_indexing) return;
  const Tensor& order = buffer("order", tensor({3, 0, 0, -1, 1}), /*persistent=*/false);
  const auto shuffle = [&order](const Tensor& x) {
    using indexing::Slice;
    const Tensor mixed = x + x.index({Slice(), order});
    mixed.index_put_({Slice(), Slice(1, 3)}, x.index({Slice(), Slice(0, 4, 2)}));
    mixed.index_put_({Slice(), order == 1}, 0.5);
    return mixed;
  };
  add_segment({"order"}, shuffle, /*is_layer=*/false);
}

void TokenModel::add_blocks(const ModelTraits& traits, int64_t width) {
  auto& list = add<nn::ModuleList<nn::TransformerBlock>>("blocks");
  const nn::TransformerBlockOptions options{.mlp_ratio = 1,
                                            .dropout = traits.block_dropout,
                                            .attention_dropout = traits.block_dropout,
                                            .drop_path = traits.drop_path};
  std::vector<std::shared_ptr<nn::TransformerBlock>> blocks;
  for (int64_t index = 0; index < traits.depth; ++index) {
    const bool is_shared = traits.shared_block && traits.shared_block->second == index;
    blocks.push_back(is_shared ? blocks.at(traits.shared_block->first)
                               : std::make_shared<nn::TransformerBlock>(width, traits.heads, options));
    nn::TransformerBlock& block = list.push_back(blocks.back());
    add_segment({text("blocks.{}", index)}, [&block](const Tensor& x) { return block(x); });
  }
  if (!traits.ties_blocks) return;
  blocks.back()->mlp.fc1.weight = blocks.front()->mlp.fc1.weight;
  blocks.back()->norm2.weight = blocks.front()->norm1.weight;
}

void TokenModel::add_head(const ModelTraits& traits, int64_t width) {
  if (traits.has_buffers) {
    gain_ = &buffer("gain", rand({width}) + 0.5);
    const Tensor& shift = buffer("shift", full({width}, 0.25), /*persistent=*/false);
    add_segment({"gain", "shift"}, [this, &shift](const Tensor& x) { return x * *gain_ + shift; }, false);
  }
  std::vector<std::string> uses{"norm", "head"};
  if (traits.has_unused) {
    add<nn::Linear>("unnamed", 3, 2);
    add<nn::Linear>("uncalled", width, 7);
    uses.emplace_back("uncalled");
  }
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", width);
  nn::Linear& head = add<nn::Linear>("head", width, vocabulary);
  if (traits.ties_head) head.weight = get_parameter("words.weight");
  add_segment(
      uses, [this, &norm, &head](const Tensor& x) { return head(norm(watch(Place::head, x).select(1, 0))); },
      /*is_layer=*/false);
}

void TokenModel::after_step() const {
  if (gain_ != nullptr) gain_->mul_(0.875);
}

Tensor TokenModel::watch(Place place, const Tensor& activation) {
  if (place == penalized_ && is_grad_enabled()) watched_ = activation;
  return activation;
}

Tensor TokenModel::take_penalties(const Tensor& logits) {
  const Tensor activation = std::exchange(watched_, {});
  if (!activation.defined()) return {};
  const Tensor slope = grad({logits.logsumexp(1).sum()}, {activation}, {.create_graph = true})[0];
  return log1p(square(slope.to(detail::compute_type(slope.dtype()))).sum({1, 2}));
}

dist::Plan plan_of(const RandomRun& run) {
  dist::Plan plan = dist::transformer_plan();
  if (run.splits_vocabulary) plan.insert(plan.end(), {{"words", dist::vocabulary()}, {"head", dist::vocabulary()}});
  return plan;
}

data::DataLoader make_loader(const RandomRun& run, const dist::ProcessGroup& data, Device device) {
  const int64_t batch_size = run.settings().batch_size;
  const int64_t samples = 3 * batch_size - batch_size / 2;
  Generator generator(run.seed, 1000);
  const Tensor inputs = randint(0, vocabulary, {samples, tokens}, {}, generator);
  Tensor labels = randint(0, vocabulary, {samples}, {}, generator);
  if (run.ignores_labels) {
    const Tensor drawn = where(rand({samples}, {}, generator) < 0.5, labels, ignored_label);
    for (int64_t first = 0; first < samples; first += batch_size) drawn[first].copy_(labels[first]);
    labels = drawn;
  }
  return data::DataLoader(data::TensorDataset({inputs, labels}), {.batch_size = batch_size,
                                                                  .shuffle = !run.ignores_labels,
                                                                  .seed = run.seed,
                                                                  .shard = {data.rank(), data.size()},
                                                                  .device = device});
}

}  // namespace tessera::test::combinations
