#include "tests/distributed/random_layouts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "distributed/pipeline/schedule.h"
#include "optim/adam.h"
#include "optim/rmsprop.h"
#include "optim/sgd.h"

namespace tessera::test::combinations {
namespace {

using detail::text;

constexpr int64_t classes = 5;
constexpr int usual_most_ranks = 8;

constexpr Bounds f64_bounds{1e-8, 1e-8, 1e-8};
constexpr Bounds f32_bounds{1e-4, 1e-2, 1e-2};
constexpr Bounds half_bounds{1e-2, 0.1, 0.1};

// Half of the draws are f64, which shows the smallest faults.
constexpr std::array f64_precisions{
    Precision{"f64", DType::f64, {}, Scaling::none, f64_bounds},
    Precision{"f64, loss scale", DType::f64, {}, Scaling::loss, f64_bounds},
    Precision{"f64, layer scales", DType::f64, {}, Scaling::layers, f64_bounds},
};
constexpr std::array other_precisions{
    Precision{"f32", DType::f32, {}, Scaling::none, f32_bounds},
    Precision{"bf16 autocast", DType::f32, DType::bf16, Scaling::none, half_bounds},
    Precision{"f16 autocast, loss scale", DType::f32, DType::f16, Scaling::loss, half_bounds},
    Precision{"f16 autocast, layer scales", DType::f32, DType::f16, Scaling::layers, half_bounds},
    Precision{"bf16 weights", DType::bf16, DType::bf16, Scaling::none, half_bounds},
    Precision{"f16 weights, loss scale", DType::f16, DType::f16, Scaling::loss, half_bounds},
    Precision{"f16 weights, layer scales", DType::f16, DType::f16, Scaling::layers, half_bounds},
};

dist::ParallelOptions draw_parallel_options(Dice& dice, const dist::MeshOptions& mesh) {
  dist::ParallelOptions options;
  options.zero_stage = dice.between(0, 3);
  const int peers = mesh.data * mesh.context;
  options.zero_group = dice.between(1, peers);
  if (peers % options.zero_group != 0) options.zero_group = 0;
  options.offload = dice.between(0, 3) == 0;
  options.sequence_parallel = dice.flip();
  options.pipeline.schedule = static_cast<dist::PipelineSchedule>(dice.between(0, 2));
  options.bucket_size = dice.pick(std::array{1, 500, 1 << 23});
  options.whole_tensor_size = dice.pick(std::array{0, 40, 1 << 15});
  options.overlap_grad_reduce = dice.flip();
  options.overlap_param_gather = dice.flip();
  return options;
}

int64_t draw_depth(Dice& dice, const Combination& drawn) {
  return drawn.mesh.pipeline * detail::traits_of(drawn.parallel.pipeline.schedule).chunks_per_stage +
         dice.between(0, 1);
}

}  // namespace

Combination draw(uint64_t seed) {
  Dice dice(seed);
  Combination drawn{.seed = seed};
  constexpr std::array axis_sizes{1, 1, 1, 2, 2, 2, 2, 2, 3, 4, 8};
  do {
    drawn.mesh = {dice.pick(axis_sizes), dice.pick(axis_sizes), dice.pick(axis_sizes)};
  } while (drawn.ranks() > usual_most_ranks);
  drawn.parallel = draw_parallel_options(dice, drawn.mesh);

  const int heads = drawn.mesh.tensor * (drawn.mesh.tensor < 3 ? 4 / drawn.mesh.tensor : 1);
  drawn.model = {.image_size = dice.pick(std::array{4, 6}),
                 .patch_size = 2,
                 .width = int64_t{4} * heads,
                 .depth = draw_depth(dice, drawn),
                 .num_heads = heads,
                 .num_classes = classes,
                 .mlp_ratio = 2,
                 .drop_path = dice.flip() ? 0.3 : 0};
  // On activations that tensor ranks divide, dropout is not meant to repeat one rank's masks.
  if (drawn.mesh.tensor == 1 && dice.flip()) drawn.model.dropout = drawn.model.attention_dropout = 0.2;

  drawn.precision = dice.flip() ? dice.pick(f64_precisions) : dice.pick(other_precisions);
  drawn.batch_size = dice.between(2, 13);
  if (dice.between(0, 3) > 0) drawn.micro_batch_size = dice.between(1, 4);
  drawn.automatic_scales = dice.flip();
  drawn.recomputes = dice.flip();
  drawn.freezes = dice.between(0, 3) == 0;
  drawn.adam = dice.flip();
  if (dice.flip()) drawn.step = {.clip_norm = 0.05, .clip_per_group = dice.flip()};
  drawn.overflows = drawn.precision.scaling != Scaling::none && dice.flip();
  drawn.accumulates = dice.between(0, 3) == 0;
  drawn.reloads = dice.between(0, 3) == 0;
  if (dice.between(0, 3) == 0) drawn.parallel.units = {"blocks.*.attn", "blocks.*.mlp.fc2"};
  return drawn;
}

Combination draw_on_all_axes(uint64_t seed, int most_ranks, bool has_experts) {
  Dice dice(seed);
  Combination drawn = draw(dice.between(0, 1 << 30));
  constexpr std::array axis_sizes{1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3, 4};
  do {
    drawn.mesh = {dice.pick(axis_sizes), dice.pick(axis_sizes), dice.pick(axis_sizes), dice.pick(axis_sizes)};
  } while (drawn.ranks() > most_ranks);
  if (most_ranks >= 16 && dice.flip()) drawn.mesh = {2, 2, 2, 2};
  const int peers = drawn.mesh.data * drawn.mesh.context;
  if (has_experts && dice.between(0, 3) > 0) {
    drawn.mesh.expert = dice.between(std::min(2, peers), peers);
    while (peers % drawn.mesh.expert != 0) ++drawn.mesh.expert;
  }
  drawn.parallel = draw_parallel_options(dice, drawn.mesh);
  const auto& schedules = detail::pipeline_schedules();
  drawn.parallel.pipeline.schedule = schedules[dice.between(0, static_cast<int>(schedules.size()) - 1)].kind;
  drawn.model.depth = drawn.mesh.pipeline > 1 ? draw_depth(dice, drawn) : dice.between(1, 2);
  drawn.batch_size = dice.between(2, 5);
  return drawn;
}

std::pair<int, int> slow_seeds(const char* usual) {
  const char* given = std::getenv("TESSERA_TEST_SEEDS");  // NOLINT(concurrency-mt-unsafe): no other thread runs
  std::istringstream words(given != nullptr ? given : usual);
  std::pair<int, int> seeds;
  if (!(words >> seeds.first >> seeds.second) || seeds.first >= seeds.second) {
    detail::fail("TESSERA_TEST_SEEDS: it is '{}'; give the first seed and the end, as in '{}'", words.str(), usual);
  }
  return seeds;
}

std::string describe_layout(const Combination& drawn) {
  const dist::ParallelOptions& options = drawn.parallel;
  return text("data {}, tensor {}, pipeline {}, context {}, expert {}, schedule {}, sequence parallel {}\n",
              drawn.mesh.data, drawn.mesh.tensor, drawn.mesh.pipeline, drawn.mesh.context, drawn.mesh.expert,
              detail::traits_of(options.pipeline.schedule).name, options.sequence_parallel) +
         text("ZeRO {} in groups of {}, offload {}, buckets of {}, whole up to {}, overlap {} and {}\n",
              options.zero_stage, options.zero_group, options.offload, options.bucket_size, options.whole_tensor_size,
              options.overlap_grad_reduce, options.overlap_param_gather) +
         text("parts of {}, recompute {}, small units {}\n", drawn.micro_batch_size.value_or(0), drawn.recomputes,
              !options.units.empty());
}

std::string describe(const Combination& drawn) {
  return text("seed {}: {}", drawn.seed, describe_layout(drawn)) +
         text("batch {}, image {}, depth {}, dropout {}, drop path {}, frozen layer {}\n", drawn.batch_size,
              drawn.model.image_size, drawn.model.depth, drawn.model.dropout, drawn.model.drop_path, drawn.freezes) +
         text("overflow {}, accumulation {}, reloading {}\n", drawn.overflows, drawn.accumulates, drawn.reloads) +
         text("{}, automatic scales {}, {}, clip {}, per group {}", drawn.precision.name, drawn.automatic_scales,
              drawn.adam ? "AdamW" : "SGD", drawn.step.clip_norm.value_or(0), drawn.step.clip_per_group);
}

train::Precision trainer_precision(const Precision& drawn) {
  const DType dtype = drawn.autocast.value_or(drawn.weights);
  if (dtype == DType::f64) return train::Precision::fp64;
  if (dtype == DType::f32) return train::Precision::fp32;
  return dtype == DType::bf16 ? train::Precision::bf16 : train::Precision::fp16;
}

bool has_half_weights(const Precision& drawn) { return drawn.weights == DType::f16 || drawn.weights == DType::bf16; }

std::unique_ptr<nn::models::ViT> make_model(const Combination& drawn, Device device) {
  manual_seed(drawn.seed);
  auto model = std::make_unique<nn::models::ViT>(drawn.model);
  model->to(device);
  const DType dtype = drawn.precision.weights;
  model->to(dtype, {.master_weights = dtype == DType::f16 || dtype == DType::bf16});
  if (drawn.freezes) model->get_submodule("blocks.0.attn").requires_grad_(false);
  return model;
}

std::unique_ptr<optim::Optimizer> make_optimizer(const Combination& drawn, const nn::ModuleBase& model) {
  std::vector<optim::ParamGroup> groups{{.weight_decay = 0.05}, {.weight_decay = 0}};
  for (const auto& [name, parameter] : model.named_parameters()) {
    groups[name.ends_with("weight") ? 0 : 1].params.push_back(parameter);
  }
  if (drawn.rmsprop) {
    return std::make_unique<optim::RMSprop>(
        groups, optim::RMSpropOptions{.lr = 1e-3, .alpha = 0.9, .eps = 1e-2, .momentum = 0.5, .centered = drawn.adam});
  }
  if (!drawn.adam) return std::make_unique<optim::SGD>(groups, optim::SGDOptions{.lr = 0.02, .momentum = 0.9});
  // The keys' bias has a gradient of pure rounding error, which a tiny epsilon would turn into full steps.
  return std::make_unique<optim::AdamW>(groups, optim::AdamOptions{.lr = 1e-3, .eps = 1e-3});
}

optim::GradScalerOptions loss_scaler_options(const Combination& drawn) {
  return {.init_scale = 64, .policy = {.growth_interval = 2}, .enabled = drawn.precision.scaling != Scaling::none};
}

optim::LayerScalerOptions layer_scaler_options(const Combination& drawn) {
  return {.scales = {{"blocks.0", 128}, {"blocks.0.mlp.fc2", 32}, {"head", 16}},
          .automatic = drawn.automatic_scales,
          .policy = {.growth_interval = 1},
          .loss = loss_scaler_options(drawn)};
}

std::unique_ptr<optim::GradScaler> make_scaler(const Combination& drawn, const nn::ModuleBase& model) {
  if (drawn.precision.scaling == Scaling::layers) {
    return std::make_unique<optim::LayerScaler>(model, layer_scaler_options(drawn));
  }
  return std::make_unique<optim::GradScaler>(loss_scaler_options(drawn));
}

data::Batch global_batch(const Combination& drawn, int64_t number) {
  Generator generator(drawn.seed, number * 2 + 1000);
  const int64_t side = drawn.model.image_size;
  const DType dtype = drawn.precision.weights == DType::f64 ? DType::f64 : DType::f32;
  const Tensor images = randn({drawn.batch_size, 3, side, side}, {.dtype = dtype}, generator);
  if (drawn.overflows && number == overflowing_step) images[-1].fill_(HUGE_VAL);
  return {.tensors = {images, randint(0, classes, {drawn.batch_size}, {}, generator)},
          .step = number,
          .global_size = drawn.batch_size};
}

Tensor loss_of(const Tensor& logits, const data::Batch& batch) { return cross_entropy(logits, batch[1]); }

Tensor all_weights(const nn::ModuleBase& model) {
  std::vector<Tensor> weights;
  for (const auto& [name, value] : model.state_dict()) weights.push_back(value.to(Device::cpu(), DType::f64).flatten());
  return cat(weights);
}

data::Batch share_of(const data::Batch& batch, const dist::ProcessGroup& data) {
  const int64_t largest = (batch.size() + data.size() - 1) / data.size();
  const int64_t start = std::min(batch.size(), largest * data.rank());
  return batch.narrow(start, std::min(largest, batch.size() - start));
}

}  // namespace tessera::test::combinations
