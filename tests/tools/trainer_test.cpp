#include "tools/trainer/trainer.h"

#include <cmath>
#include <limits>

#include "autograd/ops.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "nn/transformer.h"
#include "optim/sgd.h"
#include "tests/support/tensors.h"
#include "tools/trainer/progress.h"
#include "tools/trainer/report_queue.h"
#include "tools/trainer/run_directory.h"

namespace trainer_test {

using namespace tessera;
using data::Batch;
using train::Precision;

namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Recorder : train::Callback {
  void on_update(int64_t step) override { events += "u" + std::to_string(step) + " "; }
  void on_step(const train::StepReport& report) override {
    events += "s" + std::to_string(report.step) + " ";
    steps.push_back(report);
  }
  void on_evaluation(const train::Evaluation& evaluation) override {
    events += "e" + std::to_string(evaluation.step) + " ";
    if (after_evaluation) after_evaluation();
  }
  void on_end() override { events += "end"; }

  std::string events;
  std::vector<train::StepReport> steps;
  std::function<void()> after_evaluation;
};

/// y = w x, from w = 0.
struct Line : nn::Module {
  Line() { to(test::device()); }
  Tensor forward(const Tensor& x) override { return x * w; }
  Tensor w = parameter("w", zeros({1}));
};

train::Task regression() {
  return {.loss = [](const Tensor& output, const Batch& batch) { return mse_loss(output, batch[1]); }};
}

/// x is 1 throughout, so on targets with mean m the gradient is 2 (w - m).
data::DataLoader line_loader(const std::vector<double>& targets, int64_t batch_size) {
  const Tensor y = from_vector(targets).to(DType::f32);
  return data::DataLoader(data::TensorDataset({ones_like(y), y}), {.batch_size = batch_size});
}

struct Outcome {
  StateDict weights;
  std::vector<train::StepReport> steps;
  train::FitResult result;
};

/// Four steps of a small classifier with dropout, from a fixed seed.
Outcome fit_classifier(train::TrainerOptions options, const train::Task& task = train::classification()) {
  manual_seed(3);
  nn::Sequential model;
  model.append<nn::Linear>(6, 16);
  model.append<nn::Dropout>(0.3);
  model.append<nn::FeedForward>(16, 32, {.dropout = 0.2});
  model.append<nn::Linear>(16, 4);
  model.to(test::device());
  optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
  data::DataLoader loader(data::TensorDataset({randn({22, 6}), randint(0, 4, {22})}), {.batch_size = 12});
  options.epochs = 2;
  train::Trainer trainer(model, optimizer, task, options);
  Recorder recorder;
  trainer.add_callback(recorder);
  const train::FitResult result = trainer.fit(loader);
  return {model.state_dict(), recorder.steps, result};
}

void require_same_run(const Outcome& actual, const Outcome& expected, double tolerance) {
  REQUIRE(actual.steps.size() == 4);
  for (size_t i = 0; i < actual.steps.size(); ++i) {
    CHECK(std::abs(actual.steps[i].loss / expected.steps[i].loss - 1) <= tolerance);
    CHECK_FALSE(actual.steps[i].skipped);
  }
  for (const auto& [name, weight] : expected.weights) {
    INFO(name);
    CHECK(test::relative_error(actual.weights.at(name), weight) <= tolerance);
  }
}

}  // namespace

TEST_CASE("Trainer follows a hand calculation, with a schedule and clipping", "[device]") {
  Line model;
  optim::SGD optimizer(model.parameters(), {.lr = 0.25});
  data::DataLoader loader = line_loader({1, 3}, 2);
  train::Trainer trainer(model, optimizer, regression(),
                         {.steps = 3, .schedule = optim::step_schedule(2, 0.5), .clip_norm = 3});
  Recorder recorder;
  trainer.add_callback(recorder);
  const train::FitResult result = trainer.fit(loader);

  // The gradients are -4 (clipped to -3), -2.5 and -1.25, so w goes 0, 0.75, 1.375, 1.53125.
  std::vector<double> seen;
  for (const auto& step : recorder.steps) seen.insert(seen.end(), {step.loss, step.lr, step.grad_norm.value()});
  test::require_close(from_vector(seen), {5, 0.25, 4, 2.5625, 0.25, 2.5, 1.390625, 0.125, 1.25}, {.rtol = 1e-5});
  test::require_close(model.w, std::vector{1.53125}, {.rtol = 1e-5});
  CHECK(result.steps == 3);
  CHECK(result.samples == 6);
  CHECK(result.loss == recorder.steps.back().loss);
}

TEST_CASE("Micro-batches of any size give the whole batch's run, dropout included", "[device]") {
  const Outcome whole = fit_classifier({.clip_norm = 0.5, .precision = Precision::fp64});
  CHECK(whole.weights.begin()->second.dtype() == DType::f64);
  for (const int64_t size : {1, 5, 100}) {
    INFO("micro-batch " << size);
    require_same_run(fit_classifier({.micro_batch_size = size, .clip_norm = 0.5, .precision = Precision::fp64}), whole,
                     1e-12);
  }
}

TEST_CASE("A loss that ignores some samples is normalised once, by its terms", "[device]") {
  train::Task task{.loss = [](const Tensor& output, const Batch& batch) {
    return cross_entropy(output, batch[1], {.ignore_index = 0});
  }};
  const Outcome whole = fit_classifier({.precision = Precision::fp64}, task);
  task.loss_terms = [](const Batch& batch) { return (batch[1] != 0).sum(); };
  for (const int64_t size : {1, 5}) {
    require_same_run(fit_classifier({.micro_batch_size = size, .precision = Precision::fp64}, task), whole, 1e-12);
  }
}

TEST_CASE("Each precision computes in its type and tracks fp32", "[device]") {
  const Outcome reference = fit_classifier({});
  for (const auto& [precision, dtype] : {std::pair{Precision::bf16, DType::bf16}, {Precision::fp16, DType::f16}}) {
    for (const bool half_weights : {false, true}) {
      INFO(dtype << ", half weights " << half_weights);
      train::Task task = train::classification();
      task.loss = [expected = dtype](const Tensor& output, const Batch& batch) {
        CHECK(output.dtype() == expected);
        return cross_entropy(output, batch[1]);
      };
      const Outcome run = fit_classifier({.micro_batch_size = 5,
                                          .precision = precision,
                                          .half_weights = half_weights,
                                          .loss_scaler = {.init_scale = 1024}},
                                         task);
      require_same_run(run, reference, 1e-2);
      CHECK(run.steps[0].loss_scale.value_or(1) == (precision == Precision::fp16 ? 1024 : 1));
      // A 16-bit copy of each of the 1252 weights comes on top of the f32 one, the gradient and the momentum.
      CHECK(run.result.ranks.at(0).state_bytes == 1252 * (half_weights ? 14 : 12));
    }
  }
}

TEST_CASE("Recomputation and power-of-two layer scales change no bit", "[device]") {
  const Outcome plain = fit_classifier({});
  require_same_run(fit_classifier({.recompute = true}), plain, 0);
  require_same_run(fit_classifier({.layer_scaler = {.scales = {{"0", 256}, {"3", 16}}}}), plain, 0);
}

TEST_CASE("An overflow is skipped and reported, and the schedule moves on", "[device]") {
  Line model;
  optim::SGD optimizer(model.parameters(), {.lr = 0.25});
  data::DataLoader loader = line_loader({2}, 1);
  train::Task task = regression();
  task.forward = [&](const Batch& batch) { return model(batch[0]).to(DType::f16).to(DType::f32); };
  // The gradient of -4 fits f16 only below a scale of 2^14.
  train::Trainer trainer(model, optimizer, task,
                         {.steps = 3,
                          .schedule = optim::linear_schedule(4),
                          .precision = Precision::fp16,
                          .loss_scaler = {.init_scale = 32768, .policy = {.hysteresis = 1}},
                          .report_every = 2});
  Recorder recorder;
  trainer.add_callback(recorder);
  CHECK(trainer.fit(loader).skipped_steps == 2);
  for (size_t i = 0; i < 3; ++i) {
    CHECK(recorder.steps.at(i).skipped == (i < 2));
    CHECK(recorder.steps.at(i).loss == 4);
    CHECK(recorder.steps.at(i).loss_scale.value() == 32768 / std::exp2(i));
  }
  CHECK(model.w.item<double>() == 0.5);
  CHECK(trainer.scaler()->loss_scale().item<double>() == 8192);
}

TEST_CASE("A step reads nothing on the host, so it also runs on tensors that hold no data") {
  nn::Sequential model;
  model.append<nn::Linear>(6, 4);
  model.to(Device::meta());
  optim::SGD optimizer(model.parameters(), {.momentum = 0.9});
  train::Task task = train::classification();
  task.loss_terms = [](const Batch& batch) { return (batch[1] >= 0).sum(); };
  dist::Parallel alone = dist::parallelize(model, {});
  detail::TrainStep step(
      alone, optimizer, task,
      {.micro_batch_size = 2, .clip_norm = 1, .precision = Precision::fp16, .layer_scaler = {.automatic = true}});
  const Batch batch{.tensors = {zeros({4, 6}), tensor({0, 1, 2, 3})}, .global_size = 4};
  detail::ReportQueue reports(2, Device::meta());
  for (int64_t number = 1; number <= 2; ++number) reports.push({.step = number}, step(batch));
  REQUIRE_ERROR(reports.drain(), "meta");
}

TEST_CASE("Reports come in batches and in order, and a stopped run carries on", "[device]") {
  Line model;
  optim::SGD optimizer(model.parameters(), {.lr = 0});
  data::DataLoader loader = line_loader({1, 2, 3, 4, 5, 6}, 1);
  data::DataLoader test_loader = line_loader({1}, 1);
  train::Trainer trainer(model, optimizer, regression(), {.eval_every = 3, .report_every = 2});
  Recorder recorder;
  recorder.after_evaluation = [&] { trainer.stop(); };
  trainer.add_callback(recorder);

  CHECK(trainer.fit(loader, test_loader).steps == 3);
  CHECK(std::exchange(recorder.events, "") == "u1 u2 s1 s2 u3 s3 e3 end");
  loader.seek(0);
  CHECK(trainer.fit(loader, test_loader).first_step == 3);
  CHECK(recorder.events == "u4 u5 s4 s5 u6 s6 e6 end");
  for (const auto& report : recorder.steps) CHECK(report.loss == static_cast<double>(report.step * report.step));
}

TEST_CASE("Evaluation counts each sample once, without dropout or smoothing", "[device]") {
  nn::Sequential model;
  auto& scale = model.append<nn::Linear>(2, 2, {.bias = false});
  auto& dropout = model.append<nn::Dropout>(0.9);
  model.load_state_dict({{"0.weight", eye(2) * std::log(3)}});
  model.to(test::device());
  scale.eval();
  // The favoured class gets probability 3/4. It is right in the full batch and wrong in the short one.
  data::DataLoader loader(data::TensorDataset({tensor({{1., 0.}, {0., 1.}, {1., 0.}}), tensor({0, 1, 1})}),
                          {.batch_size = 2});
  const train::Task task = train::classification(0.5);
  CHECK(train::evaluate(model, loader, task, {.max_batches = 1}).metrics.at("top1") == 1);
  const train::Evaluation all = train::evaluate(model, loader, task);
  CHECK(all.samples == 3);
  test::require_close(from_vector<double>({all.loss, all.metrics.at("top1"), all.metrics.at("top5")}),
                      {-(2 * std::log(0.75) + std::log(0.25)) / 3, 2.0 / 3, 1}, {.rtol = 1e-6});
  CHECK(dropout.is_training());
  CHECK_FALSE(scale.is_training());
}

TEST_CASE("Evaluation leaves a model on the CPU where there is a GPU", "[cuda]") {
  nn::Linear model(2, 2);
  model.to(Device::cpu());
  data::DataLoader loader(data::TensorDataset({ones({3, 2}), tensor({0, 1, 1})}), {.batch_size = 2});
  train::evaluate(model, loader, train::classification());
  CHECK(model.weight.device() == Device::cpu());
}

TEST_CASE("A loss that stays NaN stops the run, and one skipped step does not", "[device]") {
  const auto fit = [](train::TrainerOptions options) {
    Line model;
    optim::SGD optimizer(model.parameters());
    data::DataLoader loader = line_loader({1, 1, not_a_number, 1}, 1);
    options.report_every = 7;
    return train::Trainer(model, optimizer, regression(), options).fit(loader);
  };
  REQUIRE_ERROR(fit({.steps = 1000}), "NaN at step 3", "stopped at step 12");
  REQUIRE_ERROR(fit({.steps = 3}), "NaN at step 3");
  REQUIRE_ERROR(fit({.steps = 3, .detect_anomaly = true}), "mse_loss");
  CHECK(std::isnan(fit({.steps = 20, .nan_patience = 0}).loss));
  CHECK(fit({.steps = 43, .clip_norm = 1}).skipped_steps == 11);
}

TEST_CASE("Trainer names what is wrong with its arguments") {
  Line model;
  optim::SGD optimizer(model.parameters());
  data::DataLoader loader = line_loader({1, 2}, 2);
  const auto fit = [&](const train::TrainerOptions& options, const train::Task& task = regression()) {
    train::Trainer(model, optimizer, task, options).fit(loader);
  };
  REQUIRE_ERROR(fit({.epochs = 1, .steps = 2}), "epochs is 1 and steps is 2");
  REQUIRE_ERROR(fit({.micro_batch_size = 0}), "micro_batch_size is 0");
  REQUIRE_ERROR(fit({.half_weights = true}), "half_weights", "f32");
  REQUIRE_ERROR(fit({.recompute = true}), "set_recompute");
  REQUIRE_ERROR(fit({}, {}), "no loss function");
  REQUIRE_ERROR(fit({}, {.loss = [](const Tensor& output, const Batch&) { return output; }}), "loss function", "[2]");
  REQUIRE_INPUT_ERROR(fit({.layer_scaler = {.scales = {{"fc9", 2}}}}), "fc9");

  loader =
      data::DataLoader(data::GeneratedDataset([](int64_t, Generator&) { return data::Sample{ones({}), ones({})}; }));
  REQUIRE_ERROR(fit({}), "endless", "steps");
  REQUIRE_ERROR(train::evaluate(model, loader, regression()), "endless");
  REQUIRE_NOTHROW(fit({.steps = 2}));
}

TEST_CASE("RunDirectory writes valid JSON for any value, and keeps other runs safe") {
  const test::TempDir dir;
  train::RunDirectory run(dir.path() / "a" / "b");
  run.on_step({.step = 1, .loss = 2, .lr = 1e-5});
  run.on_step({.step = 2, .loss = not_a_number, .lr = 0.5, .skipped = true, .grad_norm = HUGE_VAL, .loss_scale = 8});
  run.on_evaluation({.step = 2, .loss = 0.25, .metrics = {{"a \"b\"\n", 1}}});
  const std::string expected = R"({"step": 1, "loss": 2.0, "lr": 1e-05}
{"step": 2, "loss": null, "lr": 0.5, "grad_norm": null, "loss_scale": 8.0, "skipped": true}
{"step": 2, "test_loss": 0.25, "a \"b\"\n": 1.0}
)";
  REQUIRE_INPUT_ERROR(train::RunDirectory(run.path()), "already holds a run", "metrics.jsonl");
  REQUIRE_INPUT_ERROR(train::RunDirectory(run.path() / "metrics.jsonl"), "is a file");
  CHECK(test::read_file(run.path() / "metrics.jsonl") == expected);
}

TEST_CASE("Progress is plain lines in a file") {
  const test::TempDir dir;
  std::FILE* file = std::fopen((dir.path() / "log").c_str(), "w");
  REQUIRE(file != nullptr);
  {
    train::ProgressBar bar({.out = file, .unit = "images"});
    bar.on_begin({.steps = 2, .steps_per_epoch = 1});
    bar.on_step({.step = 1, .samples = 7400, .loss = 3, .seconds = 3700});
    bar.on_step({.step = 2, .samples = 7400, .loss = 2, .skipped = true, .seconds = 2});
    bar.on_evaluation({.step = 2, .loss = 1.5, .metrics = {{"top1", 0.25}}});
    train::download_progress("set", file)(3'000'000, 3'000'000);
  }
  std::fclose(file);
  CHECK(test::read_file(dir.path() / "log") ==
        "epoch 1/2  step 1/2  loss 3.000  2 images/s  1:01:40 left\n"
        "epoch 2/2  step 2/2  loss 2.500  3700 images/s  0:00 left  1 skipped\n"
        "step 2  test loss 1.500  top1 0.2500\n"
        "downloading set  3/3 MB\n");
}

TEST_CASE("Test-time augmentation averages mirrored and shifted views", "[device]") {
  const Tensor image = square(arange(9, {.device = test::device()})).reshape({1, 1, 3, 3}).to(DType::f32);
  const auto corner = [](const Tensor& view) { return view.flatten(1).select(1, 0); };
  test::require_close(train::mean_over_views(corner, image, train::TestViews::one), {0});
  test::require_close(train::mean_over_views(corner, image, train::TestViews::mirrored), {2});
  // Both shifted views have the centre, 16, in their top corners.
  test::require_close(train::mean_over_views(corner, image, train::TestViews::shifted), {9});
}

}  // namespace trainer_test
