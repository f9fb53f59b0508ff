#include "distributed/planner.h"

#include "core/memory.h"
#include "core/settings.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/pipeline/stages.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "optim/adam.h"
#include "tests/distributed/pipeline_support.h"

namespace planner_test {

using namespace tessera;
using data::Batch;
using dist::PipelineSchedule;
using nn::models::ViT;
using nn::models::ViTOptions;

namespace {

constexpr int64_t gigabyte = 1'000'000'000;

Batch images(int64_t samples, int64_t side, Device device) {
  return {.tensors = {zeros({samples, 3, side, side}, {.device = device}),
                      zeros({samples}, {.dtype = DType::i64, .device = device})}};
}

dist::TrainingJob vit_job(const ViTOptions& options, int64_t batch_size) {
  return {.make_model = [options] { return std::make_shared<ViT>(options); },
          .sample = images(1, options.image_size, Device::meta()),
          .batch_size = batch_size,
          .loss = [](const Tensor& logits, const Batch& batch) { return cross_entropy(logits, batch[1]); }};
}

/// A ViT about 32 wide, with a head for each tensor rank.
dist::TrainingJob small_job(int64_t depth, int64_t heads) {
  const int64_t width = 32 / heads * heads;
  dist::TrainingJob job = vit_job(
      {.image_size = 8, .patch_size = 4, .width = width, .depth = depth, .num_heads = heads, .mlp_ratio = 2}, 0);
  job.parallel = {.bucket_size = 4096, .whole_tensor_size = 256};
  return job;
}

/// Trains for real, and compares the second step with the estimate.
void check_estimate(dist::TrainingJob job, const dist::Layout& layout, int64_t micro_batches) {
  const dist::MeshOptions& axes = layout.mesh;
  const int64_t share = micro_batches * layout.micro_batch_size;
  job.batch_size = share * axes.data;
  const dist::LayoutEstimate estimate = dist::estimate_layout(job, layout);

  test::on_ranks(axes.data * axes.tensor * axes.pipeline, [&](dist::World& world) {
    // CPU kernels take scratch memory for each thread, which the planner does not count. With one thread the measured
    // peak is the same on every machine.
    set_num_threads(1);
    const Device device = world.device();
    const int64_t held_before = memory_stats(device).allocated_bytes;
    const std::shared_ptr<nn::ModuleBase> model = job.make_model();
    model->to(device);
    if (layout.recompute) detail::recompute_layers(*model);
    dist::ParallelOptions options = job.parallel;
    options.zero_stage = layout.zero_stage;
    options.pipeline.schedule = layout.schedule;
    dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(world, axes), options);
    optim::AdamW optimizer(model->parameters());
    const Batch batch = images(share, job.sample[0].size(2), device);

    int64_t sent_before = 0;
    int64_t peak = 0;
    for (int step = 0; step < 2; ++step) {
      sent_before = world.sent_bytes();
      reset_peak_memory_stats(device);
      test::TensorPeak between_kernels;
      optimizer.zero_grad();
      parallel.forward_backward(batch, job.loss,
                                {.micro_batch_size = layout.micro_batch_size, .autocast = job.pass.autocast});
      optimizer.step();
      // The CPU widens 16-bit operands inside its kernels, which the planner does not claim to count.
      peak = job.pass.autocast == DType::bf16 ? between_kernels.bytes : memory_stats(device).peak_allocated_bytes;
    }
    const Tensor most = tensor({peak - held_before, world.sent_bytes() - sent_before});
    world.all_reduce(most, dist::ReduceOp::max);
    test::expect_close(tensor({estimate.peak_bytes, estimate.sent_bytes}), most, {.rtol = 0.1},
                       "peak and sent bytes at " + test::describe(axes, layout.zero_stage, layout.schedule));
  });
}

std::vector<dist::Layout> all_layouts(int most_ranks) {
  std::vector<dist::Layout> layouts;
  for (int tensor = 1; tensor <= most_ranks; ++tensor) {
    for (int pipeline = 1; tensor * pipeline <= most_ranks; ++pipeline) {
      for (int data = 1; data * tensor * pipeline <= most_ranks; ++data) {
        for (int stage = 0; stage <= (data > 1 ? 3 : 0); ++stage) {
          layouts.push_back({.mesh = {data, tensor, pipeline}, .zero_stage = stage, .micro_batch_size = 2});
        }
      }
    }
  }
  return layouts;
}

void check_schedule(dist::Layout layout, PipelineSchedule schedule) {
  layout.schedule = schedule;
  const int64_t chunks = layout.mesh.pipeline * detail::traits_of(schedule).chunks_per_stage;
  // More micro-batches than the planner traces.
  check_estimate(small_job(chunks + 1, layout.mesh.tensor), layout, int64_t{3} * std::max(layout.mesh.pipeline, 2));
}

constexpr std::array schedules = {PipelineSchedule::one_f_one_b, PipelineSchedule::interleaved,
                                  PipelineSchedule::gpipe};

}  // namespace

TEST_CASE("Estimated memory and traffic are within 10% of measurement on every mesh and stage of up to 8 ranks") {
  size_t count = 0;
  for (dist::Layout layout : all_layouts(8)) {
    layout.recompute = ++count % 5 == 0;
    check_schedule(layout, schedules.at(count % schedules.size()));
  }
  CHECK(count == 92);
}

TEST_CASE("Estimated memory and traffic are within 10% of measurement under the zero-bubble schedules") {
  const auto schedule = GENERATE(PipelineSchedule::zero_bubble, PipelineSchedule::zbv);
  const dist::Layout layout = GENERATE(dist::Layout{.mesh = {1, 1, 2}, .micro_batch_size = 2},
                                       dist::Layout{.mesh = {1, 1, 4}, .micro_batch_size = 8},
                                       dist::Layout{.mesh = {1, 1, 3}, .micro_batch_size = 8, .recompute = true},
                                       dist::Layout{.mesh = {2, 1, 3}, .zero_stage = 2, .micro_batch_size = 2},
                                       dist::Layout{.mesh = {2, 2, 2}, .zero_stage = 3, .micro_batch_size = 2});
  REQUIRE_NOTHROW(check_schedule(layout, schedule));
}

TEST_CASE("The estimates hold for each schedule, with and without recomputation", "[.slow]") {
  for (dist::Layout layout : all_layouts(8)) {
    for (const PipelineSchedule schedule : schedules) {
      for (const bool recompute : {false, true}) {
        layout.recompute = recompute;
        REQUIRE_NOTHROW(check_schedule(layout, schedule));
      }
      if (layout.mesh.pipeline == 1) break;
    }
  }
}

TEST_CASE("The estimates hold for every bundled model, with mixed precision and sequence parallelism", "[.slow]") {
  using namespace nn::models;
  const std::vector<std::function<std::shared_ptr<nn::ModuleBase>()>> makers = {
      [] { return std::make_shared<MLP>(); }, [] { return std::make_shared<ConvNet>(); },
      [] { return std::make_shared<ResNet9>(); }, [] { return std::make_shared<ViT>(); }};
  const size_t model = GENERATE(0, 1, 2, 3);
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  CAPTURE(model, dtype);
  dist::TrainingJob job = vit_job({}, 0);
  job.make_model = makers[model];
  job.pass.autocast = dtype;
  for (const dist::MeshOptions& mesh : {dist::MeshOptions{1, 1, 1}, {2, 1, 1}, {2, 1, 3}, {2, 2, 2}}) {
    if (model == 2 && mesh.tensor > 1) continue;  // It has no plan.
    job.parallel.sequence_parallel = model == 3 && mesh.tensor > 1;
    REQUIRE_NOTHROW(check_estimate(job, {.mesh = mesh, .zero_stage = mesh.data > 1 ? 3 : 0, .micro_batch_size = 4}, 7));
  }
}

TEST_CASE("The bubble and the step time follow the schedule and the hardware") {
  dist::TrainingJob job;
  job.make_model = [] {
    auto chain = std::make_shared<nn::Sequential>();
    for (int layer = 0; layer < 32; ++layer) chain->append<nn::Linear>(4096, 4096);
    return chain;
  };
  job.sample = {.tensors = {empty({1, 4096}, {.device = Device::meta()})}};
  job.loss = [](const Tensor& output, const Batch&) { return output.mean(); };
  job.batch_size = 1 << 16;
  const dist::Hardware slow_arithmetic{.flops = 1e12};

  // Three products a layer, but for the first layer's input gradient.
  const double flops = (3 * 32 - 1) * 2.0 * 4096 * 4096 * (1 << 16);
  const auto alone = dist::estimate_layout(job, {.micro_batch_size = 1 << 12}, slow_arithmetic);
  CHECK(std::abs(alone.step_seconds / (flops / 1e12) - 1) < 0.01);
  CHECK(alone.bubble == 0);
  CHECK(alone.sent_bytes == 0);

  dist::Layout piped{.mesh = {1, 1, 2}, .micro_batch_size = 1 << 13};
  CHECK(std::abs(dist::estimate_layout(job, piped, slow_arithmetic).bubble - 1.0 / (8 + 1)) < 0.015);
  piped.schedule = PipelineSchedule::interleaved;
  CHECK(std::abs(dist::estimate_layout(job, piped, slow_arithmetic).bubble - 1.0 / (2 * 8 + 1)) < 0.015);
  piped.schedule = PipelineSchedule::zero_bubble;
  CHECK(std::abs(dist::estimate_layout(job, piped, slow_arithmetic).bubble - 1.0 / (3 * 8 + 1)) < 0.015);
  piped.schedule = PipelineSchedule::zbv;
  CHECK(std::abs(dist::estimate_layout(job, piped, slow_arithmetic).bubble - 1.0 / (6 * 8 + 1)) < 0.015);

  const dist::Layout replicated{.mesh = {16, 1, 1}, .micro_batch_size = 1 << 12};
  const auto starved = dist::estimate_layout(job, replicated, {.network_bandwidth = 1e6});
  CHECK(std::abs(starved.step_seconds / (static_cast<double>(starved.sent_bytes) / 1e6) - 1) < 0.01);
}

TEST_CASE("Equal layers are profiled once, and a layer that differs from its neighbours is not missed") {
  const std::vector<int64_t> widths{4096, 4096, 4096, 4096, 4096, 8192, 4096, 4096, 4096, 4096};
  std::vector<int> calls(widths.size() - 1);
  dist::TrainingJob job;
  job.make_model = [&] {
    auto chain = std::make_shared<nn::Sequential>();
    for (size_t layer = 0; layer < calls.size(); ++layer) {
      chain->append<nn::Linear>(widths[layer], widths[layer + 1])
          .register_forward_pre_hook([&calls, layer](const nn::ModuleBase&, std::vector<Tensor>&) { ++calls[layer]; });
    }
    return chain;
  };
  job.sample = {.tensors = {empty({1, 4096}, {.device = Device::meta()})}};
  job.loss = [](const Tensor& output, const Batch&) { return output.mean(); };
  job.batch_size = 1 << 16;

  const auto estimate = dist::estimate_layout(job, {.micro_batch_size = 1 << 12}, {.flops = 1e12});
  CHECK(calls[3] < calls[1]);
  CHECK(calls[4] == calls[1]);
  // Seven square layers and two of twice their size, with three products each but for the first one's input gradient.
  const double flops = (3 * (7 + 2 * 2) - 1) * 2.0 * 4096 * 4096 * (1 << 16);
  CHECK(std::abs(estimate.step_seconds / (flops / 1e12) - 1) < 0.01);
}

TEST_CASE("A 20-billion-parameter transformer is planned on 1,024 ranks") {
  dist::TrainingJob job =
      vit_job({.image_size = 224, .patch_size = 14, .width = 6144, .depth = 44, .num_heads = 48}, 8192);
  job.pass.autocast = DType::bf16;
  int64_t parameters = 0;
  for (const Tensor& weights : job.make_model()->parameters()) parameters += weights.numel();
  REQUIRE(parameters / gigabyte == 19);

  const uint64_t draws = default_generator().offset();
  const dist::LayoutReport report = dist::plan_layouts(job, {.ranks = 1024, .memory_bytes = 80 * gigabyte});
  CHECK(default_generator().offset() == draws);
  REQUIRE(report.layouts.size() == 10);
  double previous_seconds = 0;
  for (const dist::LayoutEstimate& estimate : report.layouts) {
    const dist::MeshOptions& mesh = estimate.layout.mesh;
    CHECK(mesh.data * mesh.tensor * mesh.pipeline == 1024);
    CHECK(estimate.peak_bytes <= 80 * gigabyte);
    // Weights, gradients and two moments are somewhere, and each rank does its share of the arithmetic.
    CHECK(estimate.peak_bytes > 16 * parameters / 1024);
    CHECK(estimate.step_seconds > 6.0 * static_cast<double>(parameters) * 257 * 8 / dist::Hardware().flops);
    CHECK(std::exchange(previous_seconds, estimate.step_seconds) <= estimate.step_seconds);
  }
}

TEST_CASE("Less memory brings sharding or recomputation, and too little is refused with what is needed") {
  const dist::TrainingJob job = vit_job({.depth = 2}, 64);
  const dist::LayoutReport roomy = dist::plan_layouts(job, {.ranks = 2, .memory_bytes = gigabyte});
  CHECK(roomy.layouts.size() == 6);  // Four ZeRO stages, a tensor axis and a pipeline.
  const int64_t limit = roomy.layouts[0].peak_bytes / 2;
  const dist::LayoutReport tight = dist::plan_layouts(job, {.ranks = 2, .memory_bytes = limit});
  for (const dist::LayoutEstimate& estimate : tight.layouts) CHECK(estimate.peak_bytes <= limit);
  CHECK(tight.layouts.at(0).step_seconds > roomy.layouts[0].step_seconds);

  REQUIRE_INPUT_ERROR(dist::plan_layouts(job, {.ranks = 2, .memory_bytes = 1'000'000}), "2 ranks", "0.001 GB",
                      "needs 0.01");
  REQUIRE_INPUT_ERROR(dist::plan_layouts(job, {.ranks = 7, .memory_bytes = gigabyte}), "7 ranks", "batch of 64");
  REQUIRE_INPUT_ERROR(dist::plan_layouts(job, {.ranks = 0, .memory_bytes = gigabyte}), "ranks is 0");
  REQUIRE_INPUT_ERROR(dist::estimate_layout(job, {.mesh = {1, 1, 3}}), "2 layers", "3 stages");
}

TEST_CASE("The search and a single estimate agree on a layout's time, with offload too") {
  dist::TrainingJob job = small_job(5, 2);
  job.batch_size = 8;
  job.parallel.offload = GENERATE(false, true);
  const dist::LayoutReport report = dist::plan_layouts(job, {.ranks = 2, .memory_bytes = gigabyte});
  REQUIRE(!report.layouts.empty());
  for (const dist::LayoutEstimate& found : report.layouts) {
    CHECK(dist::estimate_layout(job, found.layout).step_seconds == found.step_seconds);
  }
}

TEST_CASE("A user's model is planned with its own plan, or without a tensor axis") {
  using test::AwkwardModel;
  dist::TrainingJob job{.make_model = [] { return std::make_shared<AwkwardModel>(); },
                        .sample = AwkwardModel::batch(0, 1, Device::cpu()),
                        .batch_size = 8,
                        .loss = AwkwardModel::loss,
                        .pass = {.loss_terms = AwkwardModel::terms}};
  const dist::PlannerOptions options{.ranks = 2, .memory_bytes = gigabyte};
  const dist::LayoutReport unplanned = dist::plan_layouts(job, options);
  CHECK(unplanned.layouts.size() == 5);
  REQUIRE(unplanned.notes.size() == 1);
  CHECK(unplanned.notes[0].starts_with("tensor size 2: "));

  job.parallel.plan = AwkwardModel::plan();
  CHECK(dist::plan_layouts(job, options).layouts.size() == 6);

  job.make_model = [] { return std::make_shared<nn::Embedding>(AwkwardModel::vocabulary, 4); };
  job.parallel.plan.clear();
  CHECK(dist::plan_layouts(job, options).layouts.size() == 4);
}

}  // namespace planner_test
