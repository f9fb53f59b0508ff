// Expert parallelism in the decoder: with the other axes, in checkpoints and model folders, and in the planner.

#include <array>
#include <fstream>
#include <set>

#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "core/settings.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/pipeline/stages.h"
#include "distributed/planner.h"
#include "distributed/pretrained.h"
#include "nn/lora.h"
#include "nn/models/causal_lm.h"
#include "optim/adam.h"
#include "optim/muon.h"
#include "tests/distributed/ranks.h"
#include "tests/support/paths.h"
#include "tools/trainer/trainer.h"

namespace expert_parallel_decoder_test {

using namespace tessera;
using detail::text;
using dist::PipelineSchedule;
using dist::ProcessGroup;
namespace fs = std::filesystem;

namespace {

nn::CausalLMConfig decoder_config(int64_t hidden, int64_t inner, int64_t layers, int64_t experts) {
  return {.model_type = nn::ModelType::qwen3_moe,
          .vocab_size = 13,
          .hidden_size = hidden,
          .intermediate_size = inner,
          .num_hidden_layers = layers,
          .num_attention_heads = 2,
          .max_position_embeddings = 64,
          .tie_word_embeddings = true,
          .initializer_range = 0.2,
          .num_experts = experts,
          .norm_topk_prob = true};
}

struct Leg {
  dist::MeshOptions mesh{.data = 1};
  dist::ParallelOptions parallel{};
  std::optional<int64_t> micro_batch_size{};
  bool recompute = false;
  train::Mode mode = train::Mode::eager;

  int ranks() const { return static_cast<int>(detail::rank_count(mesh)); }
};

/// Two steps on one layout, and two more on another that starts from the first one's checkpoint.
struct Scenario {
  std::array<Leg, 2> legs;
  train::Precision precision = train::Precision::fp64;
  bool uses_lora = false;
};

struct LossLog : train::Callback {
  void on_step(const train::StepReport& report) override {
    test::expect(!report.skipped, "no step is skipped");
    losses.push_back(report.loss);
  }

  std::vector<double> losses;
};

struct Outcome {
  Tensor initial;
  Tensor trained;
  std::vector<double> losses;
  double test_loss;
};

Tensor all_weights(const nn::ModuleBase& model) {
  std::vector<Tensor> weights;
  for (const auto& [name, values] : model.state_dict()) weights.push_back(values.cpu().to(DType::f64).flatten());
  return cat(weights);
}

/// The third batch has one sample, so most ranks then have none.
data::DataLoader make_loader(const ProcessGroup& data, Device device) {
  Generator generator(7);
  const Tensor tokens = randint(0, 13, {17, 5}, {}, generator);
  return data::DataLoader(data::TensorDataset({tokens.narrow(1, 0, 4), tokens.narrow(1, 1, 4)}),
                          {.batch_size = 8, .shuffle = false, .shard = {data.rank(), data.size()}, .device = device});
}

Outcome train_until(int64_t steps, const Scenario& scenario, const Leg& leg, const ProcessGroup& group,
                    const fs::path& checkpoints) {
  manual_seed(3);
  // Rounding could change a token's choice of experts, so 16-bit runs send each token to all of them.
  nn::CausalLMConfig config = decoder_config(8, 6, 4, 4);
  if (scenario.precision != train::Precision::fp64) config.num_experts_per_tok = 4;
  config.mlp_only_layers = {1};
  nn::CausalLM model(config);
  model.to(group.device());
  if (scenario.precision == train::Precision::fp64) model.to(DType::f64);
  if (scenario.uses_lora) nn::add_lora(model, {.r = 2, .target_modules = {"v_proj"}});

  const dist::Mesh mesh(group, leg.mesh);
  dist::ParallelOptions options = leg.parallel;
  options.whole_tensor_size = 0;
  dist::Parallel parallel = dist::parallelize(model, mesh, options);
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-2, .eps = 1e-3});
  train::Task task = train::language_modeling();
  task.balance_loss = 0.1;
  train::Trainer trainer(parallel, optimizer, task,
                         {.steps = steps,
                          .micro_batch_size = leg.micro_batch_size,
                          .clip_norm = 0.5,
                          .precision = scenario.precision,
                          .loss_scaler = {.init_scale = 64},
                          .recompute = leg.recompute,
                          .checkpoints = {.folder = checkpoints, .best_metric = "perplexity"},
                          .mode = leg.mode});
  const Tensor initial = all_weights(model);
  LossLog log;
  trainer.add_callback(log);
  trainer.resume();
  data::DataLoader loader = make_loader(mesh.data(), group.device());
  data::DataLoader test_loader = make_loader(mesh.data(), group.device());
  const double test_loss = trainer.fit(loader, test_loader).evaluation.value_or(train::Evaluation()).loss;
  return {initial, all_weights(model), log.losses, test_loss};
}

void check(const Scenario& scenario) {
  const test::TempDir temp;
  const bool is_wide = scenario.precision == train::Precision::fp64;
  for (const int number : {0, 1}) {
    const Leg& leg = scenario.legs.at(number);
    INFO(detail::describe_sizes(leg.mesh));
    test::on_ranks(leg.ranks(), [&](ProcessGroup& group) {
      const int64_t steps = int64_t{2} * (number + 1);
      const Outcome actual = train_until(steps, scenario, leg, group, test::shared_path(group, temp.path()) / "ranks");
      const ProcessGroup alone = group.subgroup({group.rank()});
      if (group.rank() != 0) return;
      const Outcome expected = train_until(steps, scenario, {}, alone, temp.path() / "alone");
      RANK_REQUIRE(actual.losses.size() == 2 && equal(actual.initial, expected.initial));
      test::expect_match(tensor({actual.losses[0], actual.losses[1], actual.test_loss}),
                         tensor({expected.losses[0], expected.losses[1], expected.test_loss}), is_wide ? 1e-8 : 1e-2);
      test::expect_match(actual.trained - actual.initial, expected.trained - expected.initial, is_wide ? 1e-8 : 0.1);
    });
  }
}

/// The bytes that this thread has read from files, where the system says.
std::optional<int64_t> bytes_read() {
  std::string label;
  int64_t bytes = 0;
  if (std::ifstream("/proc/thread-self/io") >> label >> bytes && label == "rchar:") return bytes;
  return {};
}

constexpr int64_t planned_tokens = 32;

data::Batch token_batch(int64_t samples, uint64_t seed) {
  Generator generator(seed);
  const auto ids = [&] { return randint(0, 256, {samples, planned_tokens}, {}, generator); };
  return {.tensors = {ids(), ids()}};
}

// These barely move the weights, so the routing stays nearly even.

std::unique_ptr<optim::Optimizer> make_adamw(const nn::ModuleBase& model) {
  return std::make_unique<optim::AdamW>(model.parameters(), optim::AdamW::Options{.lr = 1e-5});
}

std::unique_ptr<optim::Optimizer> make_muon(const nn::ModuleBase& model) {
  std::vector<Tensor> matrices = model.parameters();
  std::erase_if(matrices, [](const Tensor& parameter) { return parameter.dim() != 2; });
  return std::make_unique<optim::Muon>(matrices, optim::Muon::Options{.lr = 1e-5, .ns_dtype = DType::f32});
}

dist::TrainingJob planned_job(nn::CausalLMConfig config, int64_t batch_size) {
  config.vocab_size = 256;
  config.initializer_range = 0.02;
  const train::Task task = train::language_modeling();
  return {.make_model = [config] { return std::make_shared<nn::CausalLM>(config); },
          .sample = token_batch(1, 0),
          .batch_size = batch_size,
          .loss = task.loss,
          .make_optimizer = make_adamw,
          .parallel = {.bucket_size = 8192, .whole_tensor_size = 256},
          .pass = {.loss_terms = task.loss_terms, .side_inputs = task.side_inputs}};
}

/// The peak and sent bytes of the second step, on the ranks where they are highest.
Tensor measure(const dist::TrainingJob& job, const dist::Layout& layout, dist::World& world) {
  set_num_threads(1);
  manual_seed(1);
  const int64_t held_before = memory_stats(world.device()).allocated_bytes;
  const std::shared_ptr<nn::ModuleBase> model = job.make_model();
  if (layout.recompute) detail::recompute_layers(*model);
  const dist::Mesh mesh(world, layout.mesh);
  dist::ParallelOptions options = job.parallel;
  options.zero_stage = layout.zero_stage;
  options.pipeline.schedule = layout.schedule;
  dist::Parallel parallel = dist::parallelize(*model, mesh, options);
  const std::unique_ptr<optim::Optimizer> optimizer = job.make_optimizer(*model);
  const data::Batch batch = token_batch(job.batch_size / layout.mesh.data, mesh.data().rank());
  dist::PassOptions pass = job.pass;
  pass.micro_batch_size = layout.micro_batch_size;
  int64_t sent_before = 0;
  for (int step = 0; step < 2; ++step) {
    sent_before = world.sent_bytes();
    reset_peak_memory_stats(world.device());
    optimizer->zero_grad();
    parallel.forward_backward(batch, job.loss, pass);
    optimizer->step();
  }
  Tensor most =
      tensor({memory_stats(world.device()).peak_allocated_bytes - held_before, world.sent_bytes() - sent_before});
  world.all_reduce(most, dist::ReduceOp::max);
  return most;
}

}  // namespace

TEST_CASE("experts: the decoder matches one rank with tensor ranks, and resumes in a pipeline", "[ranks]") {
  check({{Leg{.mesh = {.data = 2, .tensor = 2, .expert = 2}, .parallel = {.zero_stage = 3, .sequence_parallel = true}},
          Leg{.mesh = {.data = 2, .pipeline = 2, .expert = 2}, .micro_batch_size = 2, .recompute = true}}});
}

TEST_CASE("experts: the decoder matches one rank where context ranks share the experts", "[ranks][heavy]") {
  check({{Leg{.mesh = {.data = 1, .context = 2, .expert = 2}, .micro_batch_size = 3},
          Leg{.mesh = {.data = 2, .context = 2, .expert = 4}, .parallel = {.zero_stage = 3}, .recompute = true}}});
}

TEST_CASE("experts: the decoder matches one rank under the zero-bubble schedules", "[ranks][heavy]") {
  const dist::MeshOptions mesh{.data = 2, .pipeline = 2, .expert = 2};
  check({{Leg{mesh, {.zero_stage = 1, .pipeline = {.schedule = PipelineSchedule::zero_bubble}}, 1},
          Leg{mesh, {.zero_stage = 3, .pipeline = {.schedule = PipelineSchedule::zbv}}, 1}}});
}

TEST_CASE("experts: the decoder matches one rank in hybrid ZeRO groups of any size", "[ranks][heavy]") {
  check({{Leg{.mesh = {.data = 8, .expert = 2}, .parallel = {.zero_stage = 2, .zero_group = 4}},
          Leg{.mesh = {.data = 6, .expert = 2},
              .parallel = {.zero_stage = 3, .zero_group = 3, .offload = true},
              .micro_batch_size = 1,
              .recompute = true}}});
}

TEST_CASE("experts: the decoder matches one rank in fp16 and under LoRA, and leaves for other layouts",
          "[ranks][heavy]") {
  const bool uses_lora = GENERATE(false, true);
  check({.legs = {Leg{.mesh = {.data = 4, .expert = 4}, .parallel = {.zero_stage = 1}, .mode = train::Mode::graph},
                  Leg{.mesh = {.data = 2}, .parallel = {.zero_stage = 3}}},
         .precision = uses_lora ? train::Precision::fp64 : train::Precision::fp16,
         .uses_lora = uses_lora});
}

TEST_CASE("experts: a rank reads only its own from a model folder, and the saved folder is whole") {
  const test::TempDir temp;
  const nn::CausalLMConfig config = decoder_config(16, 512, 2, 8);
  dist::save_pretrained(nn::CausalLM(config), temp.path() / "in", {});
  const auto total = static_cast<int64_t>(fs::file_size(temp.path() / "in/model.safetensors"));
  const auto load_and_save = [&](dist::World& world) {
    nn::CausalLM model(config);
    const dist::Parallel parallel = dist::parallelize(model, dist::Mesh(world, {.expert = 4}));
    const int64_t before = bytes_read().value_or(0);
    dist::load_pretrained(model, temp.path() / "in", world);
    const int64_t read = bytes_read().value_or(0) - before;
    test::expect(read < total * 3 / 10, text("loading read {} of {} bytes", read, total));
    dist::save_pretrained(model, temp.path() / "out", world);
  };
  dist::run(4, load_and_save, {.device = DeviceType::cpu});
  const StateDict saved = load_safetensors(temp.path() / "out");
  const StateDict source = load_safetensors(temp.path() / "in");
  REQUIRE(saved.size() == source.size());
  for (const auto& [name, values] : source) REQUIRE(equal(saved.at(name), values));
  if (!bytes_read()) SKIP("the system does not count a thread's reads, so only the values were checked");
}

TEST_CASE("experts: the planner's memory and bytes are within 10% of those measured") {
  const std::vector<dist::Layout> layouts{
      {.mesh = {.data = 2, .expert = 2}},
      {.mesh = {.data = 4, .expert = 4}, .zero_stage = 1, .recompute = true},
      {.mesh = {.data = 2, .context = 2, .expert = 2}, .zero_stage = 2},
      {.mesh = {.data = 4, .expert = 2}, .zero_stage = 3},
      {.mesh = {.data = 2, .pipeline = 2, .expert = 2}, .schedule = PipelineSchedule::zero_bubble},
      {.mesh = {.data = 2, .tensor = 2, .pipeline = 2, .expert = 2}, .zero_stage = 3}};
  for (dist::Layout layout : layouts) {
    layout.micro_batch_size = 2;
    dist::TrainingJob job = planned_job(decoder_config(32, 64, 2, 8), int64_t{10} * layout.mesh.data);
    if (layout.zero_stage == 1) job.make_optimizer = make_muon;
    const dist::LayoutEstimate estimate = dist::estimate_layout(job, layout);
    const auto compare = [&](dist::World& world) {
      test::expect_close(tensor({estimate.peak_bytes, estimate.sent_bytes}), measure(job, layout, world), {.rtol = 0.1},
                         text("{}, ZeRO {}", detail::describe_sizes(layout.mesh), layout.zero_stage));
    };
    CHECK_NOTHROW(dist::run(static_cast<int>(detail::rank_count(layout.mesh)), compare, {.device = DeviceType::cpu}));
  }
}

TEST_CASE("experts: the planner's search tries the sizes that divide both the experts and the ranks") {
  const dist::TrainingJob job = planned_job(decoder_config(32, 4096, 1, 6), 4);
  const dist::LayoutReport report =
      dist::plan_layouts(job, {.ranks = 4, .memory_bytes = int64_t{1} << 30, .max_layouts = 100});
  std::set<int> sizes;
  for (const dist::LayoutEstimate& found : report.layouts) {
    sizes.insert(found.layout.mesh.expert);
    if (found.layout.mesh.expert > 1)
      CHECK(dist::estimate_layout(job, found.layout).step_seconds == found.step_seconds);
  }
  CHECK(sizes == std::set{1, 2});

  // Tokens are much smaller than these experts, so on slow links it pays to send them instead of gradients.
  const auto seconds = [&](int expert_ranks) {
    return dist::estimate_layout(job, {.mesh = {.data = 2, .expert = expert_ranks}, .micro_batch_size = 2},
                                 {.host_bandwidth = 1e6})
        .step_seconds;
  };
  CHECK(seconds(2) < seconds(1) / 10);
  REQUIRE_INPUT_ERROR(dist::estimate_layout(job, {.mesh = {.data = 4, .expert = 4}}), "6 experts", "4 expert ranks");
  REQUIRE_INPUT_ERROR(dist::estimate_layout(job, {.mesh = {.data = 3, .expert = 2}}), "expert is 2", "the 3 ranks");
  REQUIRE_INPUT_ERROR(dist::estimate_layout(job, {.mesh = {.data = 3, .expert = 0}}), "expert is 0");
}

}  // namespace expert_parallel_decoder_test
