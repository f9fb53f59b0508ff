// What a checkpoint holds, which ones a folder keeps, exports, signals, and the stored checkpoint of format version 1.
#include "distributed/checkpoint.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "autograd/ops.h"
#include "data/loader.h"
#include "distributed/parallel.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/adam.h"
#include "optim/grad_scaler.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "tests/distributed/ranks.h"

namespace checkpoint_test {

using namespace tessera;
namespace fs = std::filesystem;

namespace {

using Steps = std::vector<int64_t>;

Steps steps_in(const fs::path& folder) {
  Steps steps;
  for (const dist::CheckpointInfo& info : dist::list_checkpoints(folder)) steps.push_back(info.step);
  return steps;
}

void train_once(nn::Module& model, optim::Optimizer& optimizer, const Tensor& input) {
  optimizer.zero_grad();
  model(input).sum().backward();
  optimizer.step();
}

struct Tied : nn::ModuleBase {
  Tensor& first = parameter("first", tensor({1.5, 2.5}));
  Tensor& second = parameter("second", first);
  Tensor& count = buffer("count", tensor({7}));
  Tensor& scratch = buffer("scratch", zeros({1}), /*persistent=*/false);
};

/// What the stored checkpoint holds.
struct FixtureRun {
  FixtureRun(const dist::ProcessGroup& group, const fs::path& folder)
      : parallel(dist::parallelize(model, dist::Mesh(group), {.zero_stage = 3, .whole_tensor_size = 0})),
        checkpoints(folder, group) {
    checkpoints.add("model", model).add("optimizer", optimizer).add("scheduler", scheduler).add("scaler", scaler);
    checkpoints.add("loader", loader).add("tensors", tensors).add("strings", strings);
  }

  nn::Linear model{100, 5};
  dist::Parallel parallel;
  optim::Adam optimizer{model.parameters(), {.lr = 0.5}};
  optim::LRScheduler scheduler{optimizer, optim::step_schedule(1, 0.5)};
  optim::GradScaler scaler{{.init_scale = 4, .policy = {.growth_interval = 1}}};
  data::DataLoader loader{data::TensorDataset({zeros({10})}), {.batch_size = 2}};
  StateDict tensors;
  Metadata strings;
  dist::Checkpointer checkpoints;
};

fs::path fixture_folder() { return test::source_dir() / "tests/fixtures/checkpoint_v1"; }

}  // namespace

TEST_CASE("A checkpoint holds users' tensors and strings", "[checkpoint][device]") {
  const test::TempDir temp;
  const StateDict saved{{"scalar", full({}, -0.5, {.dtype = DType::bf16, .device = test::device()})},
                        {"empty", zeros({0, 3})},
                        {"a/b.c@0 \xc3\xa9", arange(6).view({2, 3}).transpose(0, 1)},
                        {"flags", tensor({true, false})}};
  const Metadata notes{{"bytes", std::string("\0\xff\n", 3)}, {"", ""}};
  StateDict tensors = saved;
  Metadata strings = notes;
  dist::Checkpointer checkpoints(temp.path() / "new" / "folder");
  checkpoints.add("tensors", tensors).add("strings", strings);
  REQUIRE_FALSE(checkpoints.load_latest());
  checkpoints.save(5, {.score = 0.1, .metadata = {{"note", "\"]\n"}}});

  tensors = {{"scalar", zeros({1}, {.device = test::device()})}, {"other", ones({1})}};
  strings = {{"other", "x"}};
  const dist::CheckpointInfo info = checkpoints.load_latest().value();
  REQUIRE((info.step == 5 && info.score == 0.1 && info.metadata.at("note") == "\"]\n"));
  REQUIRE(strings == notes);
  REQUIRE(tensors.size() == saved.size());
  for (const auto& [name, tensor] : saved)
    REQUIRE((tensors.at(name).dtype() == tensor.dtype() && equal(tensors.at(name), tensor)));

  REQUIRE_ERROR(checkpoints.add("tensors", tensors), "is taken");
  REQUIRE_ERROR(checkpoints.add("a/b", tensors), "letters, digits");
  REQUIRE_ERROR(checkpoints.save(-1), "negative");
  checkpoints.save(6, {.metadata = {{"note", "\xff"}}});
  REQUIRE_ERROR(checkpoints.wait(), "UTF-8");
}

TEST_CASE("A 16-bit model that is not spread resumes with its masters", "[checkpoint][device]") {
  for (const bool masters : {true, false}) {
    const test::TempDir temp;
    const auto run = [&](int steps) {
      nn::Linear model(4, 2);
      model.to(test::device());
      model.to(DType::bf16, {.master_weights = masters});
      optim::SGD optimizer(model.parameters(), {.lr = 1e-3});
      dist::Checkpointer checkpoints(temp.path());
      const bool resumed = checkpoints.add("model", model).add("optimizer", optimizer).load_latest().has_value();
      for (int step = 0; step < steps; ++step) {
        train_once(model, optimizer, ones({1, 4}, {.dtype = DType::bf16, .device = test::device()}));
        if (step == 0 && !resumed) checkpoints.save(1);
      }
      return model.state_dict().at("weight");
    };
    const Tensor unbroken = run(3);
    REQUIRE(equal(run(2), unbroken));
  }
}

TEST_CASE("Optimizer state follows parameter names, not their order", "[checkpoint]") {
  const test::TempDir temp;
  nn::Linear model(2, 2);
  const Tensor loose = ones({}).requires_grad_();
  optim::Adam saved({model.weight, model.bias, loose});
  (model(full({1, 2}, 3.0)).sum() * loose).backward();
  saved.step();
  dist::Checkpointer(temp.path()).add("model", model).add("optimizer", saved).save(1);

  optim::Adam loaded({model.bias, model.weight, loose});
  dist::Checkpointer(temp.path()).add("model", model).add("optimizer", loaded).load_latest();
  test::require_close(loaded.state_dict().at("state.0.exp_avg"), full({2}, 0.1));
  test::require_close(loaded.state_dict().at("state.1.exp_avg"), full({2, 2}, 0.3));
  REQUIRE(equal(loaded.state_dict().at("state.2.exp_avg"), saved.state_dict().at("state.2.exp_avg")));
}

TEST_CASE("A checkpoint that does not fit is refused and changes nothing", "[checkpoint]") {
  const test::TempDir temp;
  const data::TensorDataset points({zeros({10})});
  {
    nn::Linear model(2, 2);
    optim::Adam optimizer(model.parameters(), {.lr = 0.25});
    train_once(model, optimizer, ones({1, 2}));
    data::DataLoader loader(points, {.batch_size = 2});
    loader.seek(3);
    dist::Checkpointer(temp.path())
        .add("model", model)
        .add("optimizer", optimizer)
        .add("a", loader)
        .add("b", loader)
        .save(1);
  }
  nn::Linear model(2, 2);
  const Tensor before = model.weight.detach().clone();
  const auto load = [&](const std::string& name, auto&& object) {
    dist::Checkpointer(temp.path()).add("model", model).add(name, object).load_latest();
  };
  REQUIRE_INPUT_ERROR(load("average", nn::Linear(2, 2)), "'average'", "is missing", "\"model\"");
  REQUIRE_INPUT_ERROR(load("optimizer", nn::Linear(2, 2)), "of the kind \"optimizer\"");
  REQUIRE_INPUT_ERROR(load("optimizer", optim::SGD(model.parameters(), {.momentum = 0.9})), "another kind");
  REQUIRE_INPUT_ERROR(load("optimizer", optim::Adam({model.weight})), "has 2 parameters");
  REQUIRE_INPUT_ERROR(load("optimizer", optim::Adam({model.weight, model.bias, ones({1}).requires_grad_()})), "#2",
                      "missing");
  REQUIRE_INPUT_ERROR(load("optimizer", optim::Adam({{.params = {model.weight}}, {.params = {model.bias}}})),
                      "group 1");
  nn::Linear wider(3, 2, {.bias = false});
  REQUIRE_INPUT_ERROR(dist::Checkpointer(temp.path()).add("model", wider).load_latest(), "[2, 3]", "unexpected: bias");

  // Only the last object refuses, after the others have taken their state.
  optim::Adam optimizer(model.parameters(), {.lr = 0.5});
  data::DataLoader fits(points, {.batch_size = 2});
  data::DataLoader other(points, {.batch_size = 5});
  dist::Checkpointer checkpoints(temp.path());
  checkpoints.add("model", model).add("optimizer", optimizer).add("a", fits).add("b", other);
  REQUIRE_INPUT_ERROR(checkpoints.load_latest(), "DataLoader");
  REQUIRE((fits.step() == 0 && optimizer.lr() == 0.5 && !optimizer.state_dict().contains("state.0.step")));
  REQUIRE(equal(model.weight, before));
}

TEST_CASE("A folder keeps the last checkpoints and the best, across runs", "[checkpoint]") {
  const std::vector<double> scores{0.5, 0.9, 0.1, 0.9, std::nan(""), 0.3, 0.4};
  const auto kept = [&](const dist::CheckpointerOptions& options) {
    const test::TempDir temp;
    for (size_t step = 0; step < scores.size(); ++step) {
      dist::Checkpointer(temp.path(), {}, options).save(static_cast<int64_t>(step), {.score = scores[step]});
    }
    return steps_in(temp.path());
  };
  REQUIRE(kept({.keep_last = 2}) == Steps{1, 5, 6});
  REQUIRE(kept({.keep_last = 1, .higher_is_better = false}) == Steps{2, 6});
  REQUIRE(kept({.keep_last = 0}).size() == scores.size());
}

TEST_CASE("Saving clears what a kill left, and never discards a later step", "[checkpoint]") {
  const test::TempDir temp;
  const fs::path& folder = temp.path();
  Metadata strings{{"run", "first"}};
  dist::Checkpointer checkpoints(folder);
  checkpoints.add("strings", strings).save(10);
  REQUIRE_INPUT_ERROR(checkpoints.save(9), "step-00000010", "is later");

  // As a kill leaves it between the two renames that replace a step.
  fs::rename(folder / "step-00000010", folder / "step-00000010.replaced");
  for (const char* name : {".saving-step-00000010-1", ".deleting-2", "step-3 copy"}) {
    fs::copy(folder / "step-00000010.replaced", folder / name);
  }
  REQUIRE(checkpoints.load_latest().value().step == 10);
  for (const char* run : {"second", "third"}) {
    strings["run"] = run;
    checkpoints.save(10);
    strings.clear();
    checkpoints.load_latest();
    REQUIRE(strings.at("run") == run);
    REQUIRE(std::distance(fs::directory_iterator(folder), {}) == 2);
  }
  REQUIRE(fs::exists(folder / "step-3 copy"));
}

TEST_CASE("A save is published with no further call", "[ranks][checkpoint]") {
  const test::TempDir temp;
  test::on_ranks(3, [&](dist::ProcessGroup& group) {
    const fs::path folder = test::shared_path(group, temp.path());
    dist::Checkpointer(folder, group).save(4);
    group.barrier();
    RANK_REQUIRE(steps_in(folder) == Steps{4});
    RANK_REQUIRE_ERROR(dist::Checkpointer(folder, group).save(5 + group.rank()), "step 5", "rank 1 has (save step 6");
  });
}

TEST_CASE("An export has every name, the chosen dtype and the metadata", "[checkpoint]") {
  const test::TempDir temp;
  const fs::path file = temp.path() / "model.safetensors";
  REQUIRE_INPUT_ERROR(dist::export_checkpoint(temp.path(), file), "neither a checkpoint");
  Tied model;
  dist::Checkpointer(temp.path()).add("net", model).save(2, {.metadata = {{"a", "saved"}, {"b", "saved"}}});
  const fs::path checkpoint = temp.path() / "step-00000002";
  REQUIRE(load_safetensors(checkpoint / "rank-00000.safetensors").size() == 3);  // first, count and the generator

  dist::export_checkpoint(checkpoint, file, {.module = "net", .dtype = DType::f16, .metadata = {{"b", "given"}}});
  const StateDict exported = load_safetensors(file);
  REQUIRE((exported.size() == 3 && exported.at("first").dtype() == DType::f16 &&
           exported.at("count").dtype() == DType::i64));
  test::require_close(exported.at("second"), std::vector<double>{1.5, 2.5});
  REQUIRE(load_safetensors_metadata(file) == Metadata{{"a", "saved"}, {"b", "given"}});

  REQUIRE_INPUT_ERROR(dist::export_checkpoint(checkpoint, file), "'model'", "\"net\"");
  REQUIRE_INPUT_ERROR(dist::export_checkpoint(checkpoint, file, {.module = "net", .dtype = DType::u8}), "floating");
  REQUIRE_INPUT_ERROR(dist::export_checkpoint(checkpoint, checkpoint / "manifest.json", {.module = "net"}), "itself");
  nn::Linear other(1, 1);
  REQUIRE_INPUT_ERROR(dist::load_model(other, file), "missing: weight, bias");
  REQUIRE(dist::load_model(other, file, {}, /*strict=*/false).unexpected_keys.size() == 3);
}

TEST_CASE("All ranks learn of one rank's signal", "[ranks][checkpoint]") {
  test::on_ranks(3, [](dist::ProcessGroup& group) {
    const dist::InterruptGuard guard;
    RANK_REQUIRE(guard.received(group) == 0);
    if (group.rank() == 1) std::raise(SIGTERM);
    RANK_REQUIRE(guard.received(group) == SIGTERM);
  });
  REQUIRE(dist::InterruptGuard().received() == 0);
}

TEST_CASE("A second signal ends the process, and the guard puts the old handler back", "[checkpoint]") {
  const auto previous = std::signal(SIGINT, SIG_IGN);
  {
    const dist::InterruptGuard guard;
    const pid_t child = fork();
    if (child == 0) {
      std::raise(SIGTERM);
      std::raise(SIGINT);
      _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGINT));
  }
  REQUIRE(std::signal(SIGINT, previous) == SIG_IGN);
}

// The stored files stand for every checkpoint that users have, so they are never written again. A new format version
// gets a folder of its own from this case.
TEST_CASE("Write the stored checkpoint if there is none", "[.fixture]") {
  REQUIRE_FALSE(fs::exists(fixture_folder()));
  test::on_ranks(3, [](dist::ProcessGroup& group) {
    FixtureRun run(group, fixture_folder());
    run.model.load_state_dict({{"weight", arange(500.0).view({5, 100})}, {"bias", -arange(5.0)}});
    run.scaler.backward(run.model(full({1, 100}, 2.0)).sum());
    run.scaler.step(run.optimizer);
    run.scaler.update();
    run.scheduler.step();
    run.loader.seek(7);
    run.tensors["counts"] = tensor({1, 2, 3});
    run.strings["note"] = "kept";
    default_generator() = Generator(11, 22);
    run.checkpoints.save(1, {.score = 0.75, .metadata = {{"purpose", "fixture"}}});
    run.checkpoints.wait();
  });
}

TEST_CASE("The stored checkpoint of format version 1 opens", "[ranks][checkpoint]") {
  for (const int ranks : {1, 2}) {
    test::on_ranks(ranks, [](dist::ProcessGroup& group) {
      FixtureRun run(group, fixture_folder());
      const dist::CheckpointInfo info = run.checkpoints.load_latest().value();
      RANK_REQUIRE(info.step == 1 && info.score == 0.75 && info.metadata.at("purpose") == "fixture");
      // One Adam step at rate 0.5, with gradients of 2 for the weights and 1 for the biases.
      const StateDict weights = run.model.state_dict();
      test::expect_close(weights.at("weight"), arange(500.0).view({5, 100}) - 0.5);
      test::expect_close(weights.at("bias"), -arange(5.0) - 0.5);
      const StateDict state = run.optimizer.state_dict();
      test::expect_close(state.at("state.0.exp_avg"), full({5, 100}, 0.2));
      test::expect_close(state.at("state.1.exp_avg_sq"), full({5}, 0.001));
      RANK_REQUIRE(state.at("state.0.step").item<int64_t>() == 1 && run.optimizer.lr() == 0.25);
      RANK_REQUIRE(run.scheduler.current_step() == 1 && run.scaler.loss_scale().item<double>() == 8);
      RANK_REQUIRE(run.loader.step() == 7 && run.strings.at("note") == "kept");
      RANK_REQUIRE(equal(run.tensors.at("counts"), tensor({1, 2, 3})));
      RANK_REQUIRE(default_generator().seed() == 11 && default_generator().offset() == 22);
    });
  }
}

}  // namespace checkpoint_test
