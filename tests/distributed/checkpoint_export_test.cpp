// What an export holds, what it refuses, and readers of a folder that a job is saving to.
#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include "autograd/ops.h"
#include "distributed/checkpoint.h"
#include "nn/linear.h"
#include "optim/weight_average.h"
#include "tests/distributed/ranks.h"

namespace checkpoint_export_test {

using namespace tessera;
namespace fs = std::filesystem;

namespace {

struct Net : nn::ModuleBase {
  Tensor& weight = parameter("weight", tensor({4.0F}));
  Tensor& tied = parameter("tied", weight);
  Tensor& frozen = parameter("frozen", tensor({5.0F}));
  Tensor& count = buffer("count", tensor({0}));
  Tensor& mask = buffer("mask", tensor({-HUGE_VALF}));
  Tensor& scratch = buffer("scratch", zeros({1}), /*persistent=*/false);

  Net() { frozen.requires_grad_(false); }
  void set(float value) { load_state_dict({{"weight", tensor({value})}}, /*strict=*/false); }
};

/// The average of a Net whose weight has gone from 4 to 8, and whose count is 3.
void require_whole_average(const StateDict& state) {
  REQUIRE(state.size() == 5);
  for (const auto& [name, value] :
       {std::pair("weight", 6.0), {"tied", 6.0}, {"frozen", 5.0}, {"count", 3.0}, {"mask", -HUGE_VAL}}) {
    test::require_close(state.at(name), std::vector{value});
  }
  Net().load_state_dict(state);
}

/// Saves to a folder without a pause, keeping one checkpoint. Every weight equals the step that it was saved at.
class RunningJob {
 public:
  RunningJob(const fs::path& folder, bool repeats_steps) {
    job_ = std::async(std::launch::async, [&, folder, repeats_steps] {
      dist::run(1, [&](dist::World&) {
        nn::Linear model(64, 64);
        dist::Checkpointer checkpoints(folder, {}, {.keep_last = 1});
        checkpoints.add("model", model);
        for (; !stops_; ++saves_) {
          const int64_t step = repeats_steps ? saves_ / 4 : saves_.load();
          model.load_state_dict({{"weight", full({64, 64}, 1.0 * step)}, {"bias", full({64}, 1.0 * step)}});
          // A long manifest keeps a reader between its listing of the folder and its opening of the files.
          checkpoints.save(step, {.metadata = {{"note", std::string(1 << 19, 'x')}}});
          checkpoints.wait();
        }
      });
    });
    while (saves_ == 0 && is_running()) std::this_thread::yield();
  }
  ~RunningJob() { stops_ = true; }
  RunningJob(const RunningJob&) = delete;
  RunningJob& operator=(const RunningJob&) = delete;

  /// Calls `read` over and over during that many saves.
  void race(int64_t saves, const std::function<void()>& read) {
    for (const int64_t end = saves_ + saves; saves_ < end && is_running();) read();
    REQUIRE(is_running());
  }

 private:
  bool is_running() const { return job_.wait_for(std::chrono::seconds(0)) != std::future_status::ready; }

  std::atomic<bool> stops_ = false;
  std::atomic<int64_t> saves_ = 0;
  std::future<void> job_;
};

bool is_of_step(const StateDict& state, int64_t step) {
  return equal(state.at("weight"), full({64, 64}, 1.0 * step)) && equal(state.at("bias"), full({64}, 1.0 * step));
}

}  // namespace

TEST_CASE("A weight average is a whole model, however it is written", "[checkpoint]") {
  const test::TempDir temp;
  const fs::path file = temp.path() / "average.safetensors";
  Net net;
  optim::WeightAverage average(net, {.decay = 0.5});
  net.set(8);
  average.update();
  net.count = tensor({3});
  require_whole_average(average.state_dict());
  dist::save_model(average, file);
  require_whole_average(load_safetensors(file));

  dist::Checkpointer checkpoints(temp.path());
  checkpoints.add("model", net).add("average", average).save(1);
  checkpoints.wait();
  fs::remove(file);
  dist::export_checkpoint(temp.path(), file, {.module = "average"});
  require_whole_average(load_safetensors(file));

  Net other;
  optim::WeightAverage loaded(other);
  dist::Checkpointer(temp.path()).add("average", loaded).load_latest();
  loaded.swap();
  require_whole_average(other.state_dict());
}

TEST_CASE("An average that the first release saved loads, and exports as a whole model", "[checkpoint]") {
  const test::TempDir temp;
  const fs::path file = temp.path() / "average.safetensors";
  const fs::path folder = test::source_dir() / "tests/fixtures/checkpoint_v1_average";
  dist::export_checkpoint(folder, file, {.module = "average"});
  require_whole_average(load_safetensors(file));

  Net net;
  optim::WeightAverage average(net);
  dist::Checkpointer(folder).add("model", net).add("average", average).load_latest();
  require_whole_average(average.state_dict());

  average.load_state_dict({{"weight", tensor({1.0F})}, {"frozen", tensor({2.0F})}});
  test::require_close(average.state_dict().at("tied"), std::vector<double>{1});
  REQUIRE_INPUT_ERROR(average.load_state_dict({{"weight", tensor({1.0F})}}), "missing", "frozen");
}

TEST_CASE("An export of weights that are not finite, or beyond its dtype, fails and replaces no file", "[checkpoint]") {
  const test::TempDir temp;
  const fs::path file = temp.path() / "model.safetensors";
  const auto [value, dtype] =
      GENERATE(std::pair(70000.0F, DType::f16), std::pair(HUGE_VALF, DType::f32), std::pair(std::nanf(""), DType::f32));
  Net net;
  net.set(value);
  optim::WeightAverage average(net);
  dist::Checkpointer checkpoints(temp.path());
  checkpoints.add("model", net).add("average", average).save(1);
  checkpoints.wait();
  test::write_file(file, "earlier");
  for (const char* module : {"model", "average"}) {
    REQUIRE_ERROR(dist::export_checkpoint(temp.path(), file, {.module = module, .dtype = dtype}), "tied'");
    REQUIRE(test::read_file(file) == "earlier");
  }
}

TEST_CASE("Exporting, listing and loading work while a job saves and prunes", "[checkpoint]") {
  const test::TempDir temp;
  const fs::path folder = temp.path() / "checkpoints";
  const fs::path file = temp.path() / "model.safetensors";
  constexpr int64_t saves = 20;
  RunningJob job(folder, /*repeats_steps=*/GENERATE(false, true));
  SECTION("export") {
    job.race(saves, [&] {
      const int64_t step = dist::export_checkpoint(folder, file).step;
      RANK_REQUIRE(is_of_step(load_safetensors(file), step));
    });
  }
  SECTION("list") {
    job.race(saves, [&] { RANK_REQUIRE(!dist::list_checkpoints(folder).empty()); });
  }
  SECTION("load") {
    nn::Linear model(64, 64);
    dist::Checkpointer checkpoints(folder);
    checkpoints.add("model", model);
    const fs::path first = dist::list_checkpoints(folder).front().path;
    job.race(saves, [&] {
      const std::optional<dist::CheckpointInfo> loaded = checkpoints.load_latest();
      RANK_REQUIRE(loaded && loaded->skipped.empty() && is_of_step(model.state_dict(), loaded->step));
    });
    REQUIRE_INPUT_ERROR(checkpoints.load(first), "does not exist", "running job");
  }
}

}  // namespace checkpoint_export_test
