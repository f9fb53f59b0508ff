// Random combinations of every distributed feature, against one rank in plain eager code.

#include <array>
#include <cmath>
#include <random>

#include "autograd/modes.h"
#include "core/fail.h"
#include "nn/models/vit.h"
#include "optim/adam.h"
#include "optim/grad_scaler.h"
#include "optim/sgd.h"
#include "tests/distributed/tensor_support.h"

using namespace tessera;
using detail::text;

namespace {

constexpr int64_t steps = 3;
constexpr int64_t overflowing_step = 1;
constexpr int64_t classes = 5;
constexpr int most_ranks = 8;

/// On the relative error of each loss, of each tensor's first gradient, and of the whole update.
struct Bounds {
  double loss;
  double gradient;
  double update;
};

enum class Scaling : uint8_t { none, loss, layers };

struct Precision {
  const char* name;
  DType weights;
  std::optional<DType> autocast;
  Scaling scaling;
  Bounds bounds;
};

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

struct Combination {
  uint64_t seed = 0;
  dist::MeshOptions mesh;
  dist::ParallelOptions parallel;
  nn::models::ViTOptions model;
  Precision precision{};
  int64_t batch_size = 0;
  std::optional<int64_t> micro_batch_size;
  bool automatic_scales = false;
  bool recomputes = false;
  bool freezes = false;
  bool adam = false;
  optim::StepOptions step;
  bool overflows = false;    ///< In the second step, for one sample.
  bool accumulates = false;  ///< A step adds up two batches, the first under `no_sync`.
  bool reloads = false;      ///< Weights and optimizer state are saved and loaded between steps.

  int ranks() const { return mesh.data * mesh.tensor * mesh.pipeline; }
};

/// Unlike the standard distributions, the same with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool flip() { return between(0, 1) == 1; }
  template <class T, size_t N>
  T pick(const std::array<T, N>& choices) {
    return choices.at(between(0, N - 1));
  }

 private:
  std::mt19937_64 engine_;
};

dist::ParallelOptions draw_parallel_options(Dice& dice, const dist::MeshOptions& mesh) {
  dist::ParallelOptions options;
  options.zero_stage = dice.between(0, 3);
  options.zero_group = dice.between(1, mesh.data);
  if (mesh.data % options.zero_group != 0) options.zero_group = 0;
  options.offload = dice.between(0, 3) == 0;
  options.sequence_parallel = dice.flip();
  options.pipeline.schedule = static_cast<dist::PipelineSchedule>(dice.between(0, 2));
  options.bucket_size = dice.pick(std::array{1, 500, 1 << 23});
  options.whole_tensor_size = dice.pick(std::array{0, 40, 1 << 15});
  options.overlap_grad_reduce = dice.flip();
  options.overlap_param_gather = dice.flip();
  return options;
}

Combination draw(uint64_t seed) {
  Dice dice(seed);
  Combination drawn{.seed = seed};
  constexpr std::array axis_sizes{1, 1, 1, 2, 2, 2, 2, 2, 3, 4, 8};
  do {
    drawn.mesh = {dice.pick(axis_sizes), dice.pick(axis_sizes), dice.pick(axis_sizes)};
  } while (drawn.ranks() > most_ranks);
  drawn.parallel = draw_parallel_options(dice, drawn.mesh);

  const bool interleaves = drawn.parallel.pipeline.schedule == dist::PipelineSchedule::interleaved;
  const int heads = drawn.mesh.tensor * (drawn.mesh.tensor < 3 ? 4 / drawn.mesh.tensor : 1);
  drawn.model = {.image_size = dice.pick(std::array{4, 6}),
                 .patch_size = 2,
                 .width = int64_t{4} * heads,
                 .depth = drawn.mesh.pipeline * (interleaves ? 2 : 1) + dice.between(0, 1),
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

std::string describe(const Combination& drawn) {
  const dist::ParallelOptions& options = drawn.parallel;
  return text("seed {}: data {}, tensor {}, pipeline {}, schedule {}, sequence parallel {}\n", drawn.seed,
              drawn.mesh.data, drawn.mesh.tensor, drawn.mesh.pipeline,
              std::array{"gpipe", "1f1b", "interleaved"}.at(static_cast<size_t>(options.pipeline.schedule)),
              options.sequence_parallel) +
         text("ZeRO {} in groups of {}, offload {}, buckets of {}, whole up to {}, overlap {} and {}\n",
              options.zero_stage, options.zero_group, options.offload, options.bucket_size, options.whole_tensor_size,
              options.overlap_grad_reduce, options.overlap_param_gather) +
         text("batch {} in parts of {}, image {}, depth {}, dropout {}, drop path {}, recompute {}, frozen layer {}\n",
              drawn.batch_size, drawn.micro_batch_size.value_or(0), drawn.model.image_size, drawn.model.depth,
              drawn.model.dropout, drawn.model.drop_path, drawn.recomputes, drawn.freezes) +
         text("overflow {}, accumulation {}, reloading {}, small units {}\n", drawn.overflows, drawn.accumulates,
              drawn.reloads, !options.units.empty()) +
         text("{}, automatic scales {}, {}, clip {}, per group {}", drawn.precision.name, drawn.automatic_scales,
              drawn.adam ? "AdamW" : "SGD", drawn.step.clip_norm.value_or(0), drawn.step.clip_per_group);
}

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
  if (!drawn.adam) return std::make_unique<optim::SGD>(groups, optim::SGDOptions{.lr = 0.02, .momentum = 0.9});
  // The keys' bias has a gradient of pure rounding error, which a tiny epsilon would turn into full steps.
  return std::make_unique<optim::AdamW>(groups, optim::AdamOptions{.lr = 1e-3, .eps = 1e-3});
}

/// The scales grow during the run.
std::unique_ptr<optim::GradScaler> make_scaler(const Combination& drawn, const nn::ModuleBase& model) {
  const optim::GradScalerOptions loss{
      .init_scale = 64, .policy = {.growth_interval = 2}, .enabled = drawn.precision.scaling != Scaling::none};
  if (drawn.precision.scaling != Scaling::layers) return std::make_unique<optim::GradScaler>(loss);
  return std::make_unique<optim::LayerScaler>(
      model, optim::LayerScalerOptions{.scales = {{"blocks.0", 128}, {"blocks.0.mlp.fc2", 32}, {"head", 16}},
                                       .automatic = drawn.automatic_scales,
                                       .policy = {.growth_interval = 1},
                                       .loss = loss});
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

struct Outcome {
  Tensor initial_weights;
  std::vector<Tensor> losses{};  ///< Of training and evaluation in turn.
  std::vector<Tensor> norms{};
  StateDict first_gradients{};
  Tensor update{};
};

/// What differs between one rank and many.
struct Passes {
  std::function<Tensor(const data::Batch&, optim::GradScaler&, bool is_last)> train;
  std::function<Tensor(const data::Batch&)> evaluate;
  std::function<Tensor(const Tensor& parameter, optim::GradScaler&, optim::Optimizer&)> unscaled_gradient;
};

Outcome train(const Combination& drawn, nn::ModuleBase& model, const Passes& passes) {
  const auto optimizer = make_optimizer(drawn, model);
  const auto scaler = make_scaler(drawn, model);
  Outcome outcome{all_weights(model)};
  for (int64_t step = 0; step < steps; ++step) {
    optimizer->zero_grad();
    if (drawn.accumulates) passes.train(global_batch(drawn, steps + step), *scaler, false);
    const Tensor loss = passes.train(global_batch(drawn, step), *scaler, true);
    for (const auto& [name, parameter] : step == 0 ? model.named_parameters() : nn::NamedTensors()) {
      const Tensor grad = passes.unscaled_gradient(parameter, *scaler, *optimizer);
      if (grad.defined()) outcome.first_gradients[name] = grad.cpu().clone();
    }
    const optim::StepResult result = scaler->step(*optimizer, drawn.step);
    scaler->update();
    const bool overflowed = drawn.overflows && step == overflowing_step;
    RANK_REQUIRE(result.skipped.item<bool>() == overflowed);
    if (overflowed) continue;

    outcome.losses.push_back(loss.to(Device::cpu(), DType::f64));
    if (drawn.step.clip_norm) {
      RANK_REQUIRE(result.grad_norm.item<double>() > *drawn.step.clip_norm);
      outcome.norms.push_back(result.grad_norm.cpu());
    }
    if (drawn.reloads) {
      optimizer->load_state_dict(optimizer->state_dict());
      model.load_state_dict(model.state_dict());
    }
    model.eval();
    outcome.losses.push_back(passes.evaluate(global_batch(drawn, 2 * steps)).to(Device::cpu(), DType::f64));
    model.train();
  }
  outcome.update = all_weights(model) - outcome.initial_weights;
  return outcome;
}

Outcome train_alone(Combination drawn) {
  drawn.reloads = false;
  const auto model = make_model(drawn, test::device());
  const auto loss_for = [&](const data::Batch& given) {
    const data::Batch batch = given.to(test::device());
    const SamplePositionGuard position(batch.position());
    const AutocastGuard autocast(drawn.precision.autocast);
    return loss_of((*model)(batch[0]), batch);
  };
  const auto learn = [&](const data::Batch& batch, optim::GradScaler& scaler, bool /*is_last*/) {
    const Tensor loss = loss_for(batch);
    scaler.backward(loss);
    return loss.detach();
  };
  const auto gradient = [](const Tensor& parameter, optim::GradScaler& scaler, optim::Optimizer& optimizer) {
    scaler.unscale_(optimizer);
    return parameter.grad();
  };
  return train(drawn, *model, {learn, loss_for, gradient});
}

/// The last ranks' shares may be short or empty.
data::Batch share_of(const data::Batch& batch, const dist::ProcessGroup& data) {
  const int64_t largest = (batch.size() + data.size() - 1) / data.size();
  const int64_t start = std::min(batch.size(), largest * data.rank());
  return batch.narrow(start, std::min(largest, batch.size() - start));
}

Outcome train_spread(const Combination& drawn, const dist::ProcessGroup& group) {
  const auto model = make_model(drawn, group.device());
  for (const auto& [name, block] : model->get_submodule("blocks").named_children()) {
    block->set_recompute(drawn.recomputes);
  }
  const dist::Mesh mesh(group, drawn.mesh);
  dist::Parallel parallel = dist::parallelize(*model, mesh, drawn.parallel);
  dist::PassOptions options{.micro_batch_size = drawn.micro_batch_size, .autocast = drawn.precision.autocast};
  const auto learn = [&](const data::Batch& batch, optim::GradScaler& scaler, bool is_last) {
    options.scaler = &scaler;
    Tensor loss;
    const auto pass = [&] { loss = parallel.forward_backward(share_of(batch, mesh.data()), loss_of, options); };
    is_last ? pass() : parallel.no_sync(pass);
    return loss;
  };
  const auto evaluate = [&](const data::Batch& batch) {
    return parallel.evaluate(share_of(batch, mesh.data()), {loss_of}, options)[0];
  };
  const auto gradient = [&](const Tensor& parameter, optim::GradScaler&, optim::Optimizer&) {
    return parallel.full_grad(parameter);
  };
  return train(drawn, *model, {learn, evaluate, gradient});
}

void check_combination(uint64_t seed) {
  const Combination drawn = draw(seed);
  INFO(describe(drawn));
  const Outcome expected = train_alone(drawn);
  REQUIRE(expected.update.norm().item<double>() > 0);
  const Bounds& bounds = drawn.precision.bounds;
  test::on_ranks(drawn.ranks(), [&](dist::ProcessGroup& group) {
    const Outcome actual = train_spread(drawn, group);
    RANK_REQUIRE(equal(actual.initial_weights, expected.initial_weights));
    RANK_REQUIRE(actual.first_gradients.size() == expected.first_gradients.size());
    for (const auto& [name, gradient] : expected.first_gradients) {
      test::expect_match(actual.first_gradients.at(name), gradient, bounds.gradient, "the gradient of " + name);
    }
    test::expect_match(stack(actual.losses), stack(expected.losses), bounds.loss, "the losses");
    if (drawn.step.clip_norm)
      test::expect_match(stack(actual.norms), stack(expected.norms), bounds.gradient, "the norms");
    test::expect_match(actual.update, expected.update, bounds.update, "the update");
  });
}

}  // namespace

TEST_CASE("Random combinations of distributed features match one rank", "[ranks]") {
  check_combination(GENERATE(range(0, 36)));
}

TEST_CASE("500 more random combinations match one rank", "[.slow]") { check_combination(GENERATE(range(1000, 1500))); }
