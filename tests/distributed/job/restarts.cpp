// test_restarts FOLDER LOOP RANKS MAX_RESTARTS TIMEOUT FAULT...: a job for restarts_test.py.
//
// LOOP is `trainer`, `own` for a hand-written loop, `twice` for two jobs in turn, or `sweep` for two of which the first
// always crashes. There is a FAULT for each attempt, such as `kill@7`, which the last rank commits after that step.
// Step 0 is before `dist::run`, and 99 after it.

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "core/errors/fail.h"
#include "tessera.h"

using namespace tessera;
using detail::text;
namespace fs = std::filesystem;

namespace {

constexpr int64_t total_steps = 12;
constexpr int64_t save_every = 5;
constexpr int64_t after_job = 99;

void say(const std::string& line) { std::cout << line + '\n' << std::flush; }

std::string read_line() {
  std::string line;
  std::getline(std::cin, line);
  return line;
}

void count_interrupts() {
  static std::atomic<int> count = 0;
  std::signal(SIGINT, [](int /*number*/) { ++count; });
  say("waiting");
  read_line();
  say(text("{} interrupts", count.load()));
}

/// Leaves a process that only the supervisor can end.
void start_helper() {
  if (fork() != 0) return;
  sleep(60);
  _exit(0);
}

/// Takes longer than the tests' time-out, and shows meanwhile that it is at work.
void work_slowly(const std::function<void()>& sign_of_life) {
  for (int part = 0; part < 65; ++part) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    sign_of_life();
  }
}

class Fault final : public train::Callback {
 public:
  explicit Fault(const std::string& word)
      : kind_(word.substr(0, word.find('@'))), step_(std::stoll(word.substr(word.find('@') + 1))) {}

  /// The Trainer saves before it throws, so an exception that is to repeat must come again after the resume.
  void on_begin(const train::RunPlan& plan) override {
    if (kind_ == "throw") on_update(plan.first_step);
  }

  void on_update(int64_t step) override {
    if (step != step_) return;
    if (kind_ == "orphan") start_helper();
    if (kind_ == "read") say("read " + read_line());
    if (kind_ == "kill" || kind_ == "orphan" || kind_ == "read") std::raise(SIGKILL);
    if (kind_ == "stop") std::raise(SIGSTOP);
    if (kind_ == "crash") std::raise(SIGALRM);  // It leaves no core dump.
    if (kind_ == "exit") std::_Exit(3);
    if (kind_ == "throw") throw std::logic_error("a bug");
    if (kind_ == "input") throw InputError("a bad file");
    if (kind_ == "hang") std::this_thread::sleep_for(std::chrono::minutes(1));
    if (kind_ == "compute") work_slowly([] { ones({2}); });
    if (kind_ == "report") work_slowly([&] { dist::report_progress(step); });
    if (kind_ == "count") count_interrupts();
    if (kind_ != "wait") return;
    say("waiting");
    read_line();
  }

 private:
  std::string kind_;
  int64_t step_;
};

/// Waits for each save, so that a fault finds a known checkpoint.
struct FinishSaves final : train::Callback {
  explicit FinishSaves(dist::Checkpointer& checkpointer) : checkpoints(checkpointer) {}
  void on_update(int64_t /*step*/) override { checkpoints.wait(); }

  dist::Checkpointer& checkpoints;
};

Tensor squared_error(const Tensor& output, const data::Batch& batch) { return mse_loss(output, batch[1]); }

/// Returns the step that it began at.
int64_t run_training(const dist::World& world, const fs::path& folder, bool uses_trainer, Fault& fault) {
  manual_seed(3);
  data::DataLoader loader(data::TensorDataset({randn({40, 6}), randn({40, 2})}),
                          {.batch_size = 8, .shuffle = true, .shard = {world.rank(), world.size()}});
  nn::Linear model(6, 2);
  dist::Parallel parallel = dist::parallelize(model, dist::Mesh(world), {.zero_stage = 1});
  optim::AdamW optimizer(model.parameters());
  const bool is_faulty = world.rank() == world.size() - 1;

  if (uses_trainer) {
    train::Trainer trainer(parallel, optimizer, {.loss = squared_error},
                           {.steps = total_steps,
                            .checkpoints = {.folder = folder / "checkpoints", .every = save_every},
                            .stop_on_signal = true});
    train::RunDirectory run(folder / "run", {.group = world});
    FinishSaves saves(*trainer.checkpointer());
    trainer.add_callback(run);
    trainer.add_callback(saves);
    if (is_faulty) trainer.add_callback(fault);
    const train::FitResult result = trainer.fit(loader);
    if (result.signal != 0 && world.rank() == 0) say(text("signal {} at step {}", result.signal, result.steps));
    run.save_model(model);
    run.save_summary(result);
    return result.first_step;
  }

  dist::Checkpointer checkpoints(folder / "checkpoints", world);
  checkpoints.add("model", model).add("optimizer", optimizer).add("loader", loader);
  checkpoints.load_latest();
  const int64_t first_step = loader.step();
  while (loader.step() < total_steps) {
    optimizer.zero_grad();
    parallel.forward_backward(loader.next(), squared_error);
    optimizer.step();
    checkpoints.wait();
    if (is_faulty) fault.on_update(loader.step());
    if (loader.step() % save_every == 0) checkpoints.save(loader.step());
  }
  dist::save_model(model, folder / "model.safetensors", world);
  return first_step;
}

void run_program(const std::vector<std::string>& words) {
  const fs::path folder = words.at(0);
  const dist::RunOptions options{
      .device = DeviceType::cpu, .timeout_seconds = std::stod(words.at(4)), .max_restarts = std::stoi(words.at(3))};
  const size_t own_fault = 5 + static_cast<size_t>(dist::restart_count());
  Fault fault(own_fault < words.size() ? words[own_fault] : "none@0");
  const auto run_job = [&](const fs::path& in, Fault& its_fault) {
    int64_t first_step = -1;
    const auto run_rank = [&](dist::World& world) {
      const int64_t own = run_training(world, in, words[1] != "own", its_fault);
      if (world.rank() == 0) first_step = own;
    };
    dist::run(std::stoi(words.at(2)), run_rank, options);
    say(text("attempt {} began at step {}", dist::restart_count(), first_step));
  };

  if (std::getenv("TESSERA_SUPERVISOR") != nullptr) fault.on_update(0);
  if (Fault none("none@0"); words[1] == "twice") run_job(folder / "first", none);
  try {
    if (Fault crash("crash@2"); words[1] == "sweep") run_job(folder / "first", crash);
  } catch (const dist::CommunicationError& error) {
    say(text("the first job failed: {}", error.what()));
  }
  run_job(folder, fault);
  fault.on_update(after_job);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run_program({argv + 1, argv + argc});
    return 0;
  } catch (const InputError& error) {
    say(text("InputError: {}", error.what()));
    return 2;
  } catch (const std::logic_error& error) {
    say(text("logic_error: {}", error.what()));
  } catch (const std::exception& error) {
    say(text("error: {}", error.what()));
  }
  return 1;
}
