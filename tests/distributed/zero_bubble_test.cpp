// What the schedules that split backward cost, and how they go with a decoder and with graph mode. pipeline_test.cpp
// compares them with one rank on every mesh.

#include "autograd/graph.h"
#include "core/memory.h"
#include "distributed/pipeline/stages.h"
#include "nn/models/causal_lm.h"
#include "optim/adam.h"
#include "tests/distributed/pipeline_support.h"
#include "tests/support/graphs.h"

namespace zero_bubble_test {

using namespace tessera;
using data::Batch;
using dist::PipelineSchedule;

namespace {

std::unique_ptr<nn::CausalLM> decoder(int64_t layers, int64_t vocabulary, bool ties, Device device, DType dtype) {
  manual_seed(3);
  auto model = std::make_unique<nn::CausalLM>(nn::CausalLMConfig{.vocab_size = vocabulary,
                                                                 .hidden_size = 32,
                                                                 .intermediate_size = 96,
                                                                 .num_hidden_layers = layers,
                                                                 .num_attention_heads = 2,
                                                                 .tie_word_embeddings = ties});
  model->to(dtype);
  model->to(device);
  return model;
}

Batch tokens(int64_t samples, int64_t length, const nn::CausalLM& model, Device device, uint64_t seed = 0) {
  Generator generator(seed);
  const auto draw = [&] { return randint(0, model.config().vocab_size, {samples, length}, {}, generator); };
  return Batch{.tensors = {draw(), draw()}, .global_size = samples}.to(device);
}

Tensor train_on(dist::Parallel& parallel, const Batch& batch) {
  return parallel.forward_backward(
      batch, [](const Tensor& loss, const Batch&) { return loss; },
      {.micro_batch_size = 1, .side_inputs = [](const Batch& part) { return std::vector{part[1]}; }});
}

/// The most that a step's tensors add to any stage's weights and gradients, for 8 layers on 4 stages.
double fullest_peak(dist::World& world, const dist::PipelineOptions& pipeline, int64_t vocabulary, int64_t length,
                    bool recomputes) {
  const Device device = world.device();
  const auto model = decoder(8, vocabulary, false, device, DType::f32);
  if (recomputes) detail::recompute_layers(*model);
  dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(world, {.pipeline = 4}), {.pipeline = pipeline});
  const Batch batch = tokens(10, length, *model, device);
  const int64_t before = memory_stats(device).allocated_bytes;
  test::TensorPeak tensors;
  train_on(parallel, batch);
  const Tensor peak = tensor({tensors.bytes - before});
  world.all_reduce(peak, dist::ReduceOp::max);
  return peak.item<double>();
}

}  // namespace

TEST_CASE("zero-bubble: a stage sends its input's gradient before it computes its weights'", "[ranks]") {
  const bool recomputes = GENERATE(false, true);
  test::on_ranks(2, [&](dist::World& world) {
    const auto model = decoder(2, 16, false, world.device(), DType::f32);
    model->get_submodule("model.layers.1").set_recompute(recomputes);
    dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(world, {.pipeline = 2}),
                                                {.pipeline = {.schedule = PipelineSchedule::zero_bubble}});
    const Batch batch = tokens(3, 4, *model, world.device());
    train_on(parallel, batch);  // The stages agree on shapes.

    const int64_t before = world.sent_bytes();
    constexpr int64_t message_bytes = int64_t{4} * 32 * 4;
    std::vector<int64_t> sent;
    model->get_parameter("model.layers.1.mlp.up_proj.weight").register_post_accumulate_grad_hook([&](const Tensor&) {
      sent.push_back((world.sent_bytes() - before) / message_bytes);
    });
    train_on(parallel, batch);
    using Counts = std::vector<int64_t>;
    RANK_REQUIRE(world.rank() == 0 || sent == (recomputes ? Counts{0, 1, 2} : Counts{2, 3, 3}));
  });
}

TEST_CASE("zero-bubble: a decoder with side inputs gets one rank's gradients, also for a tied head", "[ranks]") {
  const auto schedule = GENERATE(PipelineSchedule::zero_bubble, PipelineSchedule::zbv);
  const auto [stage, ties] = GENERATE(table<int, bool>({{0, true}, {1, true}, {2, false}, {3, true}}));
  test::on_ranks(4, [&, stage = stage, ties = ties](dist::World& world) {
    const dist::Mesh mesh(world, {.data = 2, .pipeline = 2});
    // The head is large enough for its waiting gradients to be summed.
    const auto reference = decoder(4, 128, ties, world.device(), DType::f64);
    const auto model = decoder(4, 128, ties, world.device(), DType::f64);
    dist::Parallel parallel = dist::parallelize(
        *model, mesh, {.zero_stage = stage, .pipeline = {.schedule = schedule}, .whole_tensor_size = 64});
    const Batch batch = tokens(7, 4, *model, world.device());
    const Tensor expected = reference->loss(batch[0], batch[1]);
    expected.backward();
    test::expect_match(train_on(parallel, test::share_of(batch, mesh)), expected.detach(), 1e-10);
    for (const auto& [name, parameter] : reference->named_parameters())
      test::expect_match(parallel.full_grad(model->get_parameter(name)), parameter.grad(), 1e-10, name);
  });
}

TEST_CASE("zero-bubble: the fullest stage holds what it does under 1F1B, and only the loss and some messages more") {
  const auto [vocabulary, recomputes] = GENERATE(table<int64_t, bool>({{16, false}, {16, true}, {512, false}}));
  test::on_ranks(4, [&, vocabulary = vocabulary, recomputes = recomputes](dist::World& world) {
    const auto peak_under = [&](const dist::PipelineOptions& pipeline) {
      return fullest_peak(world, pipeline, vocabulary, /*length=*/32, recomputes);
    };
    const double usual = peak_under({.layers = {2, 2, 2, 2}});
    // A layer's activations are as large as 18 messages. The loss works on its logits, their gradient and the head's
    // gradient, and one more of those waits, however many passes do.
    const double message = 32 * 32 * sizeof(float);
    const double loss = 4.0 * 32 * static_cast<double>(vocabulary) * sizeof(float);
    RANK_REQUIRE(peak_under({.schedule = PipelineSchedule::zero_bubble}) <= usual + loss + 2 * message);
    RANK_REQUIRE(peak_under({.schedule = PipelineSchedule::zbv}) <= usual + loss + 8 * message);
  });
}

TEST_CASE("zero-bubble: a head that is much larger than the activations has only one gradient waiting") {
  test::on_ranks(4, [&](dist::World& world) {
    constexpr int64_t vocabulary = 8192;
    const auto peak_under = [&](const dist::PipelineOptions& pipeline) {
      return fullest_peak(world, pipeline, vocabulary, /*length=*/2, /*recomputes=*/false);
    };
    const double head = 32.0 * vocabulary * sizeof(float);
    const double limit = peak_under({.layers = {2, 2, 2, 2}}) + 1.2 * head;
    RANK_REQUIRE(peak_under({.schedule = PipelineSchedule::zero_bubble}) <= limit);
    RANK_REQUIRE(peak_under({.schedule = PipelineSchedule::zbv}) <= limit);
  });
}

TEST_CASE("zero-bubble: a replayed step equals an eager one", "[ranks][heavy]") {
  const auto schedule = GENERATE(PipelineSchedule::zero_bubble, PipelineSchedule::zbv);
  const int stage = GENERATE(0, 3);
  test::on_ranks(4, [&](dist::World& world) {
    const dist::Mesh mesh(world, {.data = 2, .pipeline = 2});
    const auto losses = [&](bool graphs) {
      const auto model = decoder(4, 128, true, world.device(), DType::f32);
      dist::Parallel parallel = dist::parallelize(
          *model, mesh, {.zero_stage = stage, .pipeline = {.schedule = schedule}, .whole_tensor_size = 64});
      optim::AdamW optimizer(model->parameters());
      const auto function = [&](const Batch& batch) {
        optimizer.zero_grad();
        Tensor loss = train_on(parallel, batch);
        optimizer.step();
        return loss;
      };
      auto step = graph(function);
      std::vector<Tensor> all;
      for (uint64_t number = 0; number < 6; ++number) {
        const Batch batch = test::share_of(tokens(6, 2, *model, world.device(), number), mesh);
        all.push_back((graphs ? step(batch) : function(batch)).clone());
      }
      RANK_REQUIRE(!graphs || step.stats().replays >= 2);
      return stack(all);
    };
    const Tensor eager = losses(false);
    const std::string problem = test::graph_mismatch(losses(true), eager, 1e-4);
    test::expect(problem.empty(), problem);
  });
}

}  // namespace zero_bubble_test
