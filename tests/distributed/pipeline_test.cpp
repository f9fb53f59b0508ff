#include <fmt/core.h>

#include "autograd/engine/tensor_impl.h"
#include "autograd/modes.h"
#include "core/memory.h"
#include "distributed/pipeline/stages.h"
#include "nn/activation.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "optim/sgd.h"
#include "tests/distributed/pipeline_support.h"

namespace pipeline_test {

using namespace tessera;
using data::Batch;
using dist::PipelineSchedule;
using test::AwkwardModel;
using test::share_of;

namespace {

constexpr double exact = 1e-10;
constexpr std::array schedules = {PipelineSchedule::gpipe, PipelineSchedule::one_f_one_b, PipelineSchedule::interleaved,
                                  PipelineSchedule::zero_bubble, PipelineSchedule::zbv};

template <class Model, class... Args>
std::unique_ptr<Model> seeded(Device device, DType dtype, const Args&... args) {
  manual_seed(5);
  auto model = std::make_unique<Model>(args...);
  model->to(dtype);
  model->to(device);
  return model;
}

Tensor class_loss(const Tensor& logits, const Batch& batch) { return cross_entropy(logits, batch[1]); }

Batch random_batch(const Shape& shape, Device device, DType dtype = DType::f64) {
  Generator generator(9);
  return Batch{.tensors = {randn(shape, {.dtype = dtype}, generator), randint(0, 4, {shape[0]}, {}, generator)},
               .global_size = shape[0]}
      .to(device);
}

/// The reference: one plain forward and backward on the whole batch.
Tensor plain_pass(nn::Module& model, const Batch& batch, const dist::LossFunction& loss_function) {
  const SamplePositionGuard position(batch.position());
  const Tensor loss = loss_function(model(batch[0]), batch);
  loss.backward();
  return loss.detach();
}

void expect_same_gradients(const dist::Parallel& parallel, const nn::ModuleBase& reference, double bound,
                           const std::string& what = "") {
  for (const auto& [name, expected] : reference.named_parameters()) {
    const Tensor grad = parallel.full_grad(parallel.model().get_parameter(name));
    test::expect(grad.defined() == expected.grad().defined(),
                 fmt::format("{}: whether there is a gradient for {}", what, name));
    if (grad.defined())
      test::expect_match(grad, expected.grad(), bound, fmt::format("{}: the gradient of {}", what, name));
  }
}

/// Three clipped steps, on a full batch, a short one, and one that leaves ranks empty.
void train_beside_one_rank(const dist::Mesh& mesh, dist::ParallelOptions options, int64_t depth, bool recompute) {
  const Device device = mesh.all().device();
  const std::string what = test::describe({mesh.data().size(), mesh.tensor().size(), mesh.pipeline().size()},
                                          options.zero_stage, options.pipeline.schedule);
  const auto reference = seeded<AwkwardModel>(device, DType::f64, depth);
  const auto model = seeded<AwkwardModel>(device, DType::f64, depth);
  if (recompute) detail::recompute_layers(*model);
  options.plan = AwkwardModel::plan();
  options.bucket_size = 200;
  options.whole_tensor_size = 16;
  dist::Parallel parallel = dist::parallelize(*model, mesh, options);
  const optim::SGDOptions rule{.lr = 0.5, .momentum = 0.9, .weight_decay = 0.01};
  optim::SGD reference_optimizer(reference->parameters(), rule);
  optim::SGD optimizer(model->parameters(), rule);

  int64_t step = 0;
  for (const int64_t samples : {16, 9, 1}) {
    const Batch batch = AwkwardModel::batch(step++, samples, device);
    reference_optimizer.zero_grad();
    optimizer.zero_grad();
    const Tensor loss = parallel.forward_backward(share_of(batch, mesh), AwkwardModel::loss,
                                                  {.micro_batch_size = 2, .loss_terms = AwkwardModel::terms});
    test::expect_match(loss, plain_pass(*reference, batch, AwkwardModel::loss), exact, what + ": the loss");
    expect_same_gradients(parallel, *reference, exact, what);

    const optim::StepOptions clipped{.clip_norm = 0.1};
    const Tensor norm = reference_optimizer.step(clipped).grad_norm;
    RANK_REQUIRE(norm.item<double>() > 0.1);
    test::expect_match(optimizer.step(clipped).grad_norm, norm, exact, what + ": the norm");
  }
  for (const auto& [name, expected] : reference->named_parameters()) {
    test::expect_match(parallel.full_parameter(model->get_parameter(name)), expected, exact,
                       fmt::format("{}: {}", what, name));
  }
}

struct Chain : nn::Sequential {
  explicit Chain(int64_t width = 4, int layers = 4) {
    for (int layer = 0; layer < layers; ++layer) {
      append<nn::Linear>(width, width);
      append<nn::Tanh>();
    }
  }
};

}  // namespace

TEST_CASE("Each schedule trains as one rank does, with each ZeRO stage and any other axes", "[ranks][heavy]") {
  const auto axes = GENERATE(dist::MeshOptions{1, 1, 1}, dist::MeshOptions{3, 1, 1}, dist::MeshOptions{1, 1, 2},
                             dist::MeshOptions{1, 1, 3}, dist::MeshOptions{1, 1, 4}, dist::MeshOptions{2, 1, 2},
                             dist::MeshOptions{1, 2, 2}, dist::MeshOptions{2, 2, 2});
  test::on_ranks(axes.data * axes.tensor * axes.pipeline, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, axes);
    int count = 0;
    for (const PipelineSchedule schedule : schedules) {
      if (axes.pipeline == 1 && schedule != PipelineSchedule::one_f_one_b) continue;
      for (int stage = 0; stage <= 3; stage += axes.data > 1 ? 1 : 3) {
        train_beside_one_rank(mesh, {.zero_stage = stage, .pipeline = {.schedule = schedule}}, 2 * axes.pipeline,
                              count++ % 3 == 1);
      }
    }
  });
}

TEST_CASE("Given splits, many chunks and shapes that always travel train as one rank does", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.pipeline = 2});
    const PipelineSchedule interleaved = PipelineSchedule::interleaved;
    train_beside_one_rank(mesh, {.pipeline = {.layers = {3, 0}}}, 3, false);
    train_beside_one_rank(mesh, {.pipeline = {.schedule = interleaved, .layers = {0, 2, 1, 1}}}, 4, false);
    train_beside_one_rank(mesh, {.pipeline = {.schedule = interleaved, .chunks = 3, .dynamic_shapes = true}}, 7, false);
    train_beside_one_rank(mesh, {.pipeline = {.schedule = PipelineSchedule::zero_bubble, .layers = {3, 0}}}, 3, false);
    train_beside_one_rank(
        mesh, {.pipeline = {.schedule = PipelineSchedule::zbv, .layers = {0, 2, 1, 0}, .dynamic_shapes = true}}, 3,
        false);
  });
}

TEST_CASE("A weight tied across stages stays bit-equal on all its ranks", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .pipeline = 2});
    const auto model = seeded<AwkwardModel>(group.device(), DType::f32, 3);
    dist::Parallel parallel = dist::parallelize(*model, mesh, {.zero_stage = 1});
    optim::SGD optimizer(model->parameters(), {.lr = 0.1, .momentum = 0.9});
    const Tensor tied = model->get_parameter("embed.weight");
    const Tensor before = tied.detach().clone();
    for (int64_t step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      parallel.forward_backward(share_of(AwkwardModel::batch(step, 8, group.device()), mesh), AwkwardModel::loss,
                                {.loss_terms = AwkwardModel::terms});
      optimizer.step();
    }
    const Tensor first = tied.detach().clone();
    group.broadcast(first, 0);
    RANK_REQUIRE(equal(tied, first) && !equal(tied, before));
  });
}

TEST_CASE("Calls accumulate without rescaling what is there, with or without no_sync", "[ranks]") {
  const auto schedule = GENERATE(PipelineSchedule::one_f_one_b, PipelineSchedule::zero_bubble, PipelineSchedule::zbv);
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .pipeline = 2});
    for (int stage = 0; stage <= 3; ++stage) {
      const auto reference = seeded<AwkwardModel>(group.device(), DType::f64);
      const auto model = seeded<AwkwardModel>(group.device(), DType::f64);
      dist::Parallel parallel = dist::parallelize(
          *model, mesh, {.zero_stage = stage, .pipeline = {.schedule = schedule}, .whole_tensor_size = 16});
      const auto add = [&](int64_t step) {
        const Batch batch = AwkwardModel::batch(step, 7, group.device());
        plain_pass(*reference, batch, AwkwardModel::loss);
        parallel.forward_backward(share_of(batch, mesh), AwkwardModel::loss, {.loss_terms = AwkwardModel::terms});
      };
      add(0);
      parallel.no_sync([&] { add(1); });
      add(2);
      expect_same_gradients(parallel, *reference, exact, "stage " + std::to_string(stage));
    }
  });
}

TEST_CASE("An empty micro-batch adds exact zeros, whatever the loss does with its NaN", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto reference = seeded<Chain>(group.device(), DType::f64);
    const auto model = seeded<Chain>(group.device(), DType::f64);
    dist::Parallel parallel = dist::parallelize(*model, mesh);
    const auto weighted_by = [](const nn::ModuleBase& owner) {
      return [weight = owner.get_parameter("0.bias")](const Tensor& logits, const Batch& batch) {
        return class_loss(logits, batch) * exp(weight.sum());
      };
    };
    const Batch batch = random_batch({1, 4}, group.device());
    const DetectAnomalyGuard anomalies;
    test::expect_match(parallel.forward_backward(share_of(batch, mesh), weighted_by(*model)),
                       plain_pass(*reference, batch, weighted_by(*reference)), exact);
    expect_same_gradients(parallel, *reference, exact);
  });
}

TEST_CASE("A frozen first stage gets no gradients, and batches made by hand are equal shares", "[ranks]") {
  const auto schedule = GENERATE(PipelineSchedule::one_f_one_b, PipelineSchedule::zero_bubble, PipelineSchedule::zbv);
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .pipeline = 2});
    const auto reference = seeded<Chain>(group.device(), DType::f64);
    const auto model = seeded<Chain>(group.device(), DType::f64);
    for (const int64_t layer : {0, 2}) {
      (*reference)[layer].requires_grad_(false);
      (*model)[layer].requires_grad_(false);
    }
    dist::Parallel parallel =
        dist::parallelize(*model, mesh, {.zero_stage = 3, .pipeline = {.schedule = schedule}, .whole_tensor_size = 0});
    const Batch batch = random_batch({8, 4}, group.device());
    test::expect_match(parallel.forward_backward({.tensors = share_of(batch, mesh).tensors}, class_loss),
                       plain_pass(*reference, batch, class_loss), exact);
    expect_same_gradients(parallel, *reference, exact);
  });
}

TEST_CASE("Scaled 16-bit gradients cross a cut as they cross a layer on one rank", "[ranks]") {
  const bool per_layer = GENERATE(false, true);
  const auto schedule = GENERATE(PipelineSchedule::one_f_one_b, PipelineSchedule::zero_bubble, PipelineSchedule::zbv);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    // So small that f16 gradients vanish without their scale.
    const auto faint_loss = [](const Tensor& logits, const Batch& batch) {
      return class_loss(logits.to(DType::f32), batch) * 0x1p-26;
    };
    const auto make_scaler = [&](const nn::ModuleBase& model) -> std::unique_ptr<optim::GradScaler> {
      if (!per_layer) return std::make_unique<optim::GradScaler>(optim::GradScalerOptions{.init_scale = 0x1p28});
      return std::make_unique<optim::LayerScaler>(model, optim::LayerScalerOptions{{{"", 0x1p28}, {"4", 0x1p30}}});
    };
    const auto widened = [&] {
      auto model = seeded<Chain>(group.device(), DType::f32);
      (*model)[7].register_forward_hook([](auto&, auto&, auto& outputs) { outputs[0] = outputs[0].to(DType::f32); });
      return model;
    };
    const Batch batch = random_batch({4, 4}, group.device(), DType::f32);
    const auto reference = widened();
    const auto reference_scaler = make_scaler(*reference);
    for (const Batch& half : batch.split(2)) {
      const AutocastGuard autocast(DType::f16);
      reference_scaler->backward(faint_loss((*reference)(half[0]), half) * 0.5);
    }
    optim::SGD reference_optimizer(reference->parameters());
    reference_scaler->unscale_(reference_optimizer);
    RANK_REQUIRE(reference->get_parameter("0.weight").grad().norm().item<double>() > 0);

    const auto model = widened();
    dist::Parallel parallel =
        dist::parallelize(*model, dist::Mesh(group, {.pipeline = 2}), {.pipeline = {.schedule = schedule}});
    const auto scaler = make_scaler(*model);
    parallel.forward_backward(batch, faint_loss, {.autocast = DType::f16, .scaler = scaler.get()});
    expect_same_gradients(parallel, *reference, 1e-6);
  });
}

TEST_CASE("An overflow on one stage makes every stage skip the step", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto model = seeded<Chain>(group.device(), DType::f32);
    dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(group, {.pipeline = 2}));
    model->get_parameter("0.bias").register_hook([](const Tensor& grad) { return grad * HUGE_VAL; });
    optim::SGD optimizer(model->parameters());
    optim::GradScaler scaler({.init_scale = 8, .policy = {.hysteresis = 1}});
    parallel.forward_backward(random_batch({4, 4}, group.device(), DType::f32), class_loss, {.scaler = &scaler});
    RANK_REQUIRE(scaler.step(optimizer).skipped.item<bool>());
    scaler.update();
    RANK_REQUIRE(scaler.loss_scale().item<double>() == 4);
  });
}

TEST_CASE("Evaluation counts every sample and term once, on any layout", "[ranks]") {
  const auto axes = GENERATE(dist::MeshOptions{1, 1, 1}, dist::MeshOptions{2, 1, 1}, dist::MeshOptions{2, 1, 2});
  const auto schedule = GENERATE(PipelineSchedule::interleaved, PipelineSchedule::zbv);
  test::on_ranks(axes.data * axes.pipeline, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, axes);
    const auto reference = seeded<AwkwardModel>(group.device(), DType::f64);
    const auto model = seeded<AwkwardModel>(group.device(), DType::f64);
    dist::Parallel parallel =
        dist::parallelize(*model, mesh, {.zero_stage = 3, .pipeline = {.schedule = schedule}, .whole_tensor_size = 0});
    reference->eval();
    model->eval();
    const auto mean_logit = [](const Tensor& logits, const Batch&) { return logits.mean(); };
    for (const int64_t samples : {5, 1}) {
      const Batch batch = AwkwardModel::batch(0, samples, group.device());
      const auto means = parallel.evaluate(share_of(batch, mesh), {AwkwardModel::loss, mean_logit},
                                           {.micro_batch_size = 1, .loss_terms = AwkwardModel::terms});
      const Tensor logits = (*reference)(batch[0]);
      RANK_REQUIRE(!means[0].requires_grad());
      test::expect_match(means[0], AwkwardModel::loss(logits, batch), exact);
      test::expect_match(means[1], logits.mean(), exact);
    }
  });
}

TEST_CASE("Evaluation after training uses the first data rank's running statistics", "[ranks]") {
  const int stages = GENERATE(1, 2);
  test::on_ranks(2 * stages, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .pipeline = stages});
    const auto make = [&] {
      auto model = seeded<Chain>(group.device(), DType::f64, 4, 1);
      model->append<nn::BatchNorm>(4);
      model->to(DType::f64);
      model->to(group.device());
      return model;
    };
    const auto reference = make();
    const auto model = make();
    dist::Parallel parallel = dist::parallelize(*model, mesh);
    const Batch batch = random_batch({8, 4}, group.device());
    for (int round = 0; round < 2; ++round) {
      reference->train();
      model->train();
      (*reference)(batch.narrow(0, 4)[0]);
      if (stages == 1) {
        plain_pass(*model, share_of(batch, mesh), class_loss);
      } else {
        parallel.forward_backward(share_of(batch, mesh), class_loss, {.micro_batch_size = 4});
      }
      reference->eval();
      model->eval();
      test::expect_match(parallel.evaluate(share_of(batch, mesh), {class_loss})[0],
                         class_loss((*reference)(batch[0]), batch), exact);
    }
  });
}

TEST_CASE("Every bundled model can be cut", "[ranks]") {
  using namespace nn::models;
  const auto schedule = GENERATE(PipelineSchedule::one_f_one_b, PipelineSchedule::zero_bubble);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.pipeline = 2});
    const Device device = group.device();
    const std::vector<std::function<std::unique_ptr<nn::Module>()>> makers = {
        [&] { return seeded<MLP>(device, DType::f32); }, [&] { return seeded<ConvNet>(device, DType::f32); },
        [&] { return seeded<ResNet9>(device, DType::f32); },
        [&] {
          const ViTOptions small{.patch_size = 16, .width = 16, .depth = 2, .dropout = 0.1, .drop_path = 0.5};
          return seeded<ViT>(device, DType::f32, small);
        }};
    const Batch batch = random_batch({2, 3, 32, 32}, device, DType::f32);
    for (const auto& make : makers) {
      const auto reference = make();
      const auto model = make();
      dist::Parallel parallel = dist::parallelize(*model, mesh, {.pipeline = {.schedule = schedule}});
      test::expect_match(parallel.forward_backward(batch, class_loss, {.micro_batch_size = 2}),
                         plain_pass(*reference, batch, class_loss), 1e-6);
      const Tensor first = model->parameters()[0];
      test::expect_match(parallel.full_grad(first), reference->parameters()[0].grad(), 1e-5);
    }
  });
}

TEST_CASE("A stage holds only its own weights, and under 1F1B a fixed number of activations", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.pipeline = 4});
    const Device device = group.device();
    constexpr int64_t width = 128;
    constexpr int64_t micro_batch = 16;
    const auto peak_over = [&](PipelineSchedule schedule, int64_t micro_batches) {
      reset_peak_memory_stats(device);
      const int64_t at_start = memory_stats(device).allocated_bytes;
      const auto model = seeded<Chain>(device, DType::f32, width, 8);
      dist::Parallel parallel =
          dist::parallelize(*model, mesh, {.pipeline = {.schedule = schedule, .layers = {2, 2, 2, 2}}});
      // Two layers' weights and gradients, where the model has eight layers.
      RANK_REQUIRE(memory_stats(device).peak_allocated_bytes - at_start < 5 * width * width * 4);
      RANK_REQUIRE_ERROR(model->get_parameter(group.rank() == 0 ? "4.bias" : "0.bias").sum(), "another pipeline stage");

      const Batch batch = random_batch({micro_batches * micro_batch, width}, device, DType::f32);
      parallel.forward_backward(batch, class_loss, {.micro_batch_size = micro_batch});
      const int64_t before = memory_stats(device).allocated_bytes;
      reset_peak_memory_stats(device);
      parallel.forward_backward(batch, class_loss, {.micro_batch_size = micro_batch});
      return memory_stats(device).peak_allocated_bytes - before;
    };
    RANK_REQUIRE(peak_over(PipelineSchedule::one_f_one_b, 32) == peak_over(PipelineSchedule::one_f_one_b, 8));
    RANK_REQUIRE(peak_over(PipelineSchedule::gpipe, 32) > 3 * peak_over(PipelineSchedule::gpipe, 8));
  });
}

TEST_CASE("Shapes that change on their own are refused, unless they are declared dynamic", "[ranks]") {
  const auto run = [](bool dynamic_shapes) {
    test::on_ranks(2, [&](dist::ProcessGroup& group) {
      const auto model = seeded<Chain>(group.device(), DType::f64);
      (*model)[3].register_forward_hook([copies = int64_t{0}](auto&, auto&, std::vector<Tensor>& outputs) mutable {
        outputs[0] = outputs[0].expand({++copies, -1, -1});
      });
      dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(group, {.pipeline = 2}),
                                                  {.pipeline = {.dynamic_shapes = dynamic_shapes}});
      const auto copies = [](const Tensor& output, const Batch&) { return output.sum() * 0 + output.size(0); };
      RANK_REQUIRE(parallel.forward_backward(random_batch({4, 4}, group.device()), copies).item<double>() == 1.5);
    });
  };
  run(true);
  REQUIRE_ERROR(run(false), "f64 [2, 2, 4]", "f64 [1, 2, 4]", "dynamic_shapes");
}

TEST_CASE("Passes that cannot run are refused before any starts", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh stages(group, {.pipeline = 2});
    nn::Linear uncut(4, 4);
    RANK_REQUIRE_ERROR(dist::parallelize(uncut, stages), "Linear", "2 stages", "nn::Segmented");

    const Batch batch = random_batch({4, 4}, group.device(), DType::f32);
    Chain chain;
    dist::Parallel piped = dist::parallelize(chain, stages);
    RANK_REQUIRE_ERROR(piped.forward_backward(batch, class_loss, {.micro_batch_size = 0}), "micro-batch size is 0");
    RANK_REQUIRE_ERROR(piped.forward_backward(batch, class_loss, {.forward = [](const Batch& b) { return b[0]; }}),
                       "PassOptions::forward", "leave it unset");
    RANK_REQUIRE_ERROR(piped.forward_backward({}, class_loss), "0 samples");
    RANK_REQUIRE_ERROR(piped.evaluate(batch, {}), "at least one function");

    dist::Parallel replicated = dist::parallelize(uncut, dist::Mesh(group));
    RANK_REQUIRE_ERROR(replicated.forward_backward(batch, class_loss), "4 samples", "2 data ranks at most 2");
    RANK_REQUIRE_ERROR(replicated.forward_backward(batch.narrow(0, 2), [](const Tensor& y, const Batch&) { return y; }),
                       "the loss function", "[2, 4]");
    const NoGradGuard no_grad;
    RANK_REQUIRE_ERROR(replicated.forward_backward(batch.narrow(0, 2), class_loss), "NoGradGuard");
  });
}

}  // namespace pipeline_test
