// The balance loss on every kind of layout. The reference is one rank's nn::BalanceLoss, which
// tests/nn/mixture_models_test.cpp compares with transformers.

#include "autograd/grad.h"
#include "core/memory.h"
#include "core/settings.h"
#include "distributed/pipeline/stages.h"
#include "distributed/planner.h"
#include "nn/lora.h"
#include "nn/mixture_of_experts.h"
#include "nn/models/causal_lm.h"
#include "nn/normalization.h"
#include "optim/adam.h"
#include "tests/distributed/same_run_support.h"
#include "tests/support/test.h"
#include "tools/trainer/task.h"

namespace balance_loss_test {

using namespace tessera;
using namespace tessera::test::same_run;
using dist::PipelineSchedule;

namespace {

constexpr double coefficient = 0.7;

enum class Scaler : uint8_t { none, loss, layers };

struct Case {
  const char* name;
  dist::MeshOptions mesh;
  dist::ParallelOptions parallel{};
  std::optional<int64_t> micro_batch_size{};
  int64_t samples = 8;
  bool recomputes = false;
  Scaler scaler = Scaler::none;
  bool uses_lora = false;
};

/// Layer 0 has an MLP, so that a stage of four has no experts.
nn::CausalLMConfig small_config() {
  return {.model_type = nn::ModelType::qwen3_moe,
          .vocab_size = 13,
          .hidden_size = 8,
          .intermediate_size = 6,
          .num_hidden_layers = 4,
          .num_attention_heads = 2,
          .initializer_range = 0.4,
          .num_experts = 4,
          .moe_intermediate_size = 4,
          .norm_topk_prob = true,
          .mlp_only_layers = {0}};
}

std::unique_ptr<nn::CausalLM> make_decoder(const Case& given, Device device) {
  manual_seed(2);
  nn::CausalLMConfig config = small_config();
  // Tensor ranks draw other masks than one rank.
  if (given.mesh.tensor == 1) config.attention_dropout = 0.2;
  auto model = std::make_unique<nn::CausalLM>(config);
  if (given.uses_lora) nn::add_lora(*model);
  model->to(DType::f64);
  model->to(device);
  return model;
}

/// Tokens, labels and the mask. Sample i ends in i % 6 tokens of padding, so one has nothing else.
std::vector<Tensor> padded_samples(int64_t count) {
  Generator generator(5);
  const Tensor mask = arange(5) < 5 - remainder(arange(count), 6).unsqueeze(1);
  const Tensor labels = where(mask, randint(0, 13, {count, 5}, {}, generator), -100);
  labels[0][0].fill_(-100);
  return {randint(0, 13, {count, 5}, {}, generator), labels, mask};
}

template <class Gradient>
Tensor all_gradients(const nn::ModuleBase& model, const Gradient& gradient_of) {
  std::vector<Tensor> grads;
  for (const Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) grads.push_back(gradient_of(parameter).flatten());
  }
  return cat(grads);
}

Tensor local_gradients(const nn::ModuleBase& model) {
  return all_gradients(model, [](const Tensor& parameter) { return parameter.grad(); });
}

Tensor full_gradients(const dist::Parallel& parallel) {
  return all_gradients(parallel.model(), [&](const Tensor& parameter) { return parallel.full_grad(parameter); });
}

dist::PassOptions balanced_pass(std::optional<int64_t> micro_batch_size) {
  const train::Task task = train::language_modeling();
  return {.micro_batch_size = micro_batch_size,
          .loss_terms = task.loss_terms,
          .side_inputs = task.side_inputs,
          .balance_loss = coefficient,
          .token_mask = task.token_mask};
}

void check_case(const Case& given) {
  INFO(given.name);
  const std::vector<Tensor> whole = padded_samples(given.samples);
  const auto reference = make_decoder(given, Device::cpu());
  const auto [plain, balanced] = [&] {
    const SamplePositionGuard position({});
    const nn::BalanceLoss balance(*reference, whole[2]);
    const Tensor loss = reference->loss(whole[0], whole[1]);
    return std::pair(loss.detach(), loss + coefficient * balance.value());
  }();
  balanced.backward();
  const Tensor expected_plain = plain;
  const Tensor expected_loss = balanced.detach();
  const Tensor expected_gradients = local_gradients(*reference);

  test::on_ranks(ranks_of(given.mesh), [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, given.mesh);
    const auto model = make_decoder(given, group.device());
    if (given.recomputes) detail::recompute_layers(*model);
    dist::ParallelOptions options = given.parallel;
    options.whole_tensor_size = 0;
    dist::Parallel parallel = dist::parallelize(*model, mesh, options);
    optim::GradScaler loss_scaler({.init_scale = 1024});
    optim::LayerScaler layer_scaler(*model, {.scales = {{"model.layers.2", 64}, {"model.layers.1.mlp.gate", 4}},
                                             .automatic = true,
                                             .loss = optim::GradScalerOptions{.init_scale = 8}});
    dist::PassOptions pass = balanced_pass(given.micro_batch_size);
    if (given.scaler != Scaler::none) pass.scaler = given.scaler == Scaler::loss ? &loss_scaler : &layer_scaler;

    const data::Batch batch = share_of({whole[0], whole[1]}, mesh, group.device());
    const dist::LossFunction loss = train::language_modeling().loss;
    for (int repeat = 0; repeat < 2; ++repeat) {
      model->zero_grad();
      test::expect_match(parallel.forward_backward(batch, loss, pass), expected_loss, rounding, "the loss");
      test::expect_match(full_gradients(parallel), expected_gradients, rounding, "the gradients");
    }
    test::expect_match(parallel.evaluate(batch, {loss}, pass)[0], expected_plain, rounding, "the evaluation");
  });
}

/// A user's model. Its norm counts its batches.
std::shared_ptr<nn::Sequential> make_own_model(Device device, bool with_norm = false) {
  manual_seed(4);
  auto net = std::make_shared<nn::Sequential>();
  net->append<nn::Linear>(3, 4);
  net->append<nn::MixtureOfExperts>(4, 6, 3);
  if (with_norm) net->append<nn::BatchNorm1d>(4);
  net->to(DType::f64);
  net->to(device);
  return net;
}

}  // namespace

TEST_CASE("Balance loss: micro-batches, data ranks and tensor ranks give one rank's loss and gradients", "[ranks]") {
  check_case(GENERATE(
      Case{"one rank", {1, 1, 1}}, Case{"micro-batches", {1, 1, 1}, {}, 3, 8, /*recomputes=*/true, Scaler::loss},
      Case{"data ranks", {2, 1, 1}, {.zero_stage = 2}, {}, 8, false, Scaler::layers},
      Case{"a rank without samples", {4, 1, 1}, {.zero_stage = 3}, 1, /*samples=*/3},
      Case{"an empty micro-batch", {2, 1, 1}, {.zero_stage = 3}, 2, /*samples=*/5, true},
      Case{"tensor ranks", {1, 2, 1}, {}, 4},
      Case{"replicated experts", {1, 2, 1}, {.plan = {{"lm_head", dist::vocabulary()}}}},
      Case{"sequence parallelism", {2, 2, 1}, {.zero_stage = 1, .sequence_parallel = true}, 2, 8, true, Scaler::loss}));
}

TEST_CASE("Balance loss: pipelines give one rank's loss and gradients", "[ranks][heavy]") {
  check_case(GENERATE(
      Case{"a stage without experts", {1, 1, 4}, {}, 2, 8, false, Scaler::loss},
      Case{"GPipe", {1, 1, 2}, {.pipeline = {PipelineSchedule::gpipe}}, 3, 8, true, Scaler::layers},
      Case{"interleaved", {2, 1, 2}, {.zero_stage = 2, .pipeline = {PipelineSchedule::interleaved}}, 2},
      Case{"zero-bubble", {1, 1, 4}, {.pipeline = {PipelineSchedule::zero_bubble}}, 1, 8, false, Scaler::layers},
      Case{"zbv",
           {2, 2, 2},
           {.zero_stage = 3, .sequence_parallel = true, .pipeline = {PipelineSchedule::zbv}, .whole_tensor_size = 0},
           1,
           7,
           false,
           Scaler::loss},
      Case{"LoRA", {1, 2, 2}, {}, 4, 8, false, Scaler::none, /*uses_lora=*/true},
      Case{"all axes", {2, 2, 2}, {.zero_stage = 3, .sequence_parallel = true}, 2, 8, true, Scaler::loss}));
}

TEST_CASE("Balance loss: a plain loop on a user's model pools the ranks' tokens", "[ranks]") {
  const auto loss_of = [](nn::Sequential& model, const data::Batch& batch) {
    const nn::BalanceLoss balance(model);
    const Tensor loss = class_loss(model(batch[0]), batch);
    Tensor value = balance.value();
    (loss + coefficient * value).backward();
    return value;
  };
  const auto reference = make_own_model(Device::cpu());
  const Tensor expected = loss_of(*reference, {samples(8)}).detach();
  const Tensor expected_gradients = local_gradients(*reference);
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {2, 2, 1});
    const auto model = make_own_model(group.device());
    const dist::Parallel parallel = dist::parallelize(
        *model, mesh, {.zero_stage = 3, .plan = {{"1", dist::split_experts()}}, .whole_tensor_size = 0});
    test::expect_match(loss_of(*model, share_of(samples(8), mesh, group.device())), expected, rounding);
    test::expect_match(full_gradients(parallel), expected_gradients, rounding);
  });
}

TEST_CASE("Balance loss: the counting pass skips the first micro-batch and changes no buffer or later draw") {
  const int64_t micro_batches = GENERATE(1, 4);
  const auto run = [&](double balance_loss) {
    const auto model = make_own_model(Device::cpu(), /*with_norm=*/true);
    int64_t calls = 0;
    model->register_forward_pre_hook([&](nn::ModuleBase&, std::vector<Tensor>& inputs) {
      ++calls;
      inputs[0] = inputs[0] + randn({}, inputs[0].options());
    });
    dist::parallelize(*model, {})
        .forward_backward({samples(8)}, class_loss,
                          {.micro_batch_size = 8 / micro_batches, .balance_loss = balance_loss});
    CHECK(calls == (balance_loss > 0 ? 2 * micro_batches - 1 : micro_batches));
    return weights_of(*model);
  };
  test::require_close(run(coefficient), run(0), {.atol = 0});
  REQUIRE_INPUT_ERROR(run(-1), "balance_loss is -1");
}

TEST_CASE("Balance loss: a gradient penalty in the loss function does not differentiate it") {
  const auto model = make_own_model(Device::cpu());
  const data::Batch batch{samples(6)};
  batch[0].requires_grad_();
  const auto penalty = [&](const Tensor& output, const data::Batch& part) {
    return grad({output.sum()}, {part[0]}, {.create_graph = true})[0].square().mean() + output.mean();
  };
  Tensor expected;
  {
    const nn::BalanceLoss balance(*model);
    const Tensor loss = penalty((*model)(batch[0]), batch);
    (loss + coefficient * balance.value()).backward();
    expected = local_gradients(*model);
  }
  model->zero_grad();
  dist::parallelize(*model, {}).forward_backward(batch, penalty, {.balance_loss = coefficient});
  test::require_close(local_gradients(*model), expected, {.atol = rounding});
}

TEST_CASE("Balance loss: padding is what follows the last document with a label") {
  const Tensor labels = tensor({{1, -100, 2, -100}, {-100, 3, -100, -100}, {-100, -100, -100, -100}});
  const Tensor positions = tensor({{0, 1, 0, 1}, {0, 1, 0, 1}, {0, 1, 2, 3}});
  const auto mask_of = train::language_modeling().token_mask;
  test::require_close(mask_of({{labels, labels, positions}}), {1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0});
  test::require_close(mask_of({{labels, labels}}), {1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 0, 0});
}

TEST_CASE("Balance loss: the planner knows its traffic and time, and the memory of the experts") {
  nn::CausalLMConfig config = small_config();
  config.hidden_size = 64;
  config.moe_intermediate_size = 32;
  config.initializer_range = 0.02;
  const dist::Layout layout = GENERATE(dist::Layout{.mesh = {2, 1, 1}, .zero_stage = 3, .micro_batch_size = 1},
                                       dist::Layout{.mesh = {1, 2, 2}, .micro_batch_size = 1});
  const Tensor tokens = randint(0, 13, {8, 32});
  dist::TrainingJob job{.make_model = [&] { return std::make_shared<nn::CausalLM>(config); },
                        .sample = {{tokens, tokens}},
                        .batch_size = 8,
                        .loss = train::language_modeling().loss,
                        .parallel = {.whole_tensor_size = 0},
                        .pass = balanced_pass(1)};
  const dist::LayoutEstimate estimate = dist::estimate_layout(job, layout);
  test::on_ranks(ranks_of(layout.mesh), [&](dist::World& world) {
    set_num_threads(1);
    const int64_t held_before = memory_stats(world.device()).allocated_bytes;
    const dist::Mesh mesh(world, layout.mesh);
    nn::CausalLM model(config);
    dist::Parallel parallel = dist::parallelize(model, mesh, {.zero_stage = layout.zero_stage, .whole_tensor_size = 0});
    optim::AdamW optimizer(model.parameters());
    const data::Batch batch = share_of({tokens, tokens}, mesh, world.device());
    int64_t sent_before = 0;
    for (int step = 0; step < 2; ++step) {
      sent_before = world.sent_bytes();
      reset_peak_memory_stats(world.device());
      optimizer.zero_grad();
      parallel.forward_backward(batch, job.loss, job.pass);
      optimizer.step();
    }
    const Tensor most =
        tensor({memory_stats(world.device()).peak_allocated_bytes - held_before, world.sent_bytes() - sent_before});
    world.all_reduce(most, dist::ReduceOp::max);
    test::expect_close(tensor({estimate.peak_bytes, estimate.sent_bytes}), most, {.rtol = 0.1}, "peak and sent bytes");
  });
  job.pass.balance_loss = 0;
  CHECK(estimate.step_seconds > 1.15 * dist::estimate_layout(job, layout).step_seconds);
}

TEST_CASE("Tensor plans refuse experts that they cannot split", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {1, 4, 1});
    const auto with_plan = [&](const dist::Plan& plan, bool sequence_parallel = false) {
      const auto model = make_own_model(group.device());
      static_cast<void>(dist::parallelize(*model, mesh, {.plan = plan, .sequence_parallel = sequence_parallel}));
    };
    RANK_REQUIRE_ERROR(with_plan({{"1", dist::split_experts()}}), "each expert of '1' has 6 features", "1, 2, 3 or 6");
    RANK_REQUIRE_ERROR(with_plan({{"0", dist::split_experts()}}), "'0', a Linear");
    RANK_REQUIRE_ERROR(with_plan({{"1", dist::sequence()}}, true), "give it split_experts()");
    nn::CausalLM decoder(small_config());
    RANK_REQUIRE_ERROR(dist::parallelize(decoder, mesh), "width 4 or 6", "use 1 or 2 tensor ranks");
  });
}

}  // namespace balance_loss_test
