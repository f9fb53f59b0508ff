// test_job LAUNCH RANKS SCENARIO TIMEOUT: a job for the tests that need whole processes.
//
// LAUNCH is `run` for dist::run on the CPU. `copies` and `rendezvous` take the two ways in which GPU ranks start, with
// letters standing in for NCCL.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <thread>

#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "distributed/distributed.h"
#include "distributed/health/socket_link.h"
#include "distributed/launch/process_job.h"
#include "distributed/launch/relaunch.h"
#include "nn/linear.h"
#include "optim/sgd.h"

using namespace tessera;
using detail::text;

namespace {

void say(const std::string& line) { std::cout << line + '\n' << std::flush; }

/// Knows only `all_gather`, which is enough for bytes and barriers.
class LetterCommunicator final : public detail::Communicator {
 public:
  LetterCommunicator(detail::Monitor& monitor, detail::Membership members)
      : Communicator(std::move(members)), monitor_(monitor) {}

  std::unique_ptr<detail::Request> post(const detail::Call& call, const detail::Ticket& ticket,
                                        const detail::Launch& /*work*/) override {
    const detail::CallTracker::Waiting waiting(tracker(), ticket, call);
    const std::string own(reinterpret_cast<const char*>(call.input), call.bytes());
    for (int to = 0; to < size(); ++to) monitor_.send_value(to, text("{} {}", ticket.sequence, rank()), own);
    for (int from = 0; from < size(); ++from) {
      const std::string part = monitor_.await_value(text("{} {}", ticket.sequence, from));
      std::memcpy(call.output + from * call.bytes(), part.data(), part.size());
    }
    return nullptr;
  }

 private:
  detail::Monitor& monitor_;
};

void train(dist::World& world, bool forever) {
  nn::Linear model(16, 4);
  const Tensor inputs = randn({8 * world.size(), 16}).chunk(world.size())[world.rank()];
  const Tensor targets = inputs.narrow(1, 0, 4);
  const dist::Parallel parallel = dist::parallelize(model, dist::Mesh(world), {.zero_stage = 1});
  optim::SGD optimizer(model.parameters(), {.lr = 0.2});
  std::vector<Tensor> losses;
  for (int step = 0; forever || step < 50; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mse_loss(model(inputs), targets);
    loss.backward();
    optimizer.step();
    if (step == 0) say(text("rank {} is training in process {}", world.rank(), getpid()));
    if (step == 0 || step == 49) losses.push_back(loss.detach());
  }
  const Tensor means = stack(losses);
  world.all_reduce(means, dist::ReduceOp::avg);
  if (means[1].item<double>() > means[0].item<double>() / 10) detail::fail("the loss did not fall");
  if (world.rank() == 0) say(text("loss {} to {}", means[0].item<double>(), means[1].item<double>()));
}

void pass_more_than_2_to_the_31(dist::World& world) {
  constexpr int64_t count = (int64_t{1} << 31) + 5;
  const Tensor bytes = full({count}, world.rank() == 0 ? 7 : 0, {.dtype = DType::u8});
  if (world.rank() == 0) bytes[count - 1].fill_(9);
  dist::Work work = world.rank() == 0 ? world.send(bytes, 1) : world.recv(bytes, 0);
  work.wait();
  world.broadcast(bytes, 1);
  say(text("from {} to {}", bytes.min().item<int>(), bytes[count - 1].item<int>()));
}

/// Stops this process, as a scheduler that suspends the job would, and has it continued after `seconds`.
void suspend(int seconds) {
  const pid_t self = getpid();
  const pid_t waker = fork();
  if (waker == 0) {
    sleep(seconds);
    kill(self, SIGCONT);
    _exit(0);
  }
  static_cast<void>(std::raise(SIGSTOP));
  waitpid(waker, nullptr, 0);
}

/// Rank 1 does the damage, or rank 0 in the scenarios that end in 0.
void play(const std::string& scenario, dist::World& world) {
  say(text("rank {} is number {} of {} on its host, in process {}", world.rank(), world.local_rank(),
           world.local_size(), getpid()));
  if (scenario.starts_with("train")) return train(world, scenario == "train-forever");
  if (scenario == "large") return pass_more_than_2_to_the_31(world);
  world.barrier();
  if (scenario == "input") throw InputError("a bad flag");
  if (scenario == "suspend" && (world.backend() != dist::Backend::threads || world.rank() == 1)) {
    // Ranks that are threads stop together, with rank 0 by then in a collective.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    suspend(2);
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  if (world.rank() == (scenario.ends_with('0') ? 0 : 1)) {
    if (scenario.starts_with("kill")) static_cast<void>(std::raise(SIGKILL));
    if (scenario.starts_with("freeze")) static_cast<void>(std::raise(SIGSTOP));
    if (scenario.starts_with("doze")) suspend(3);
    if (scenario == "exit") std::_Exit(3);
    if (scenario == "hang") std::this_thread::sleep_for(std::chrono::hours(1));
    if (scenario == "throw") throw std::runtime_error("a bug");
  }
  std::string digits;
  for (const std::string& digit : world.all_gather_bytes(std::to_string(world.rank()))) digits += digit;
  if (world.rank() == 0) say("gathered " + digits);
}

void launch(const std::string& how, int ranks, const std::string& scenario, const dist::RunOptions& options) {
  const auto function = [&](dist::World& world) { play(scenario, world); };
  const auto run_rank = [&](const std::shared_ptr<detail::Link>& link,
                            const detail::Monitor::DescribeEnd& describe_end) {
    const auto open_world = [](detail::Monitor& monitor, detail::Membership members, const detail::HostPlace&) {
      return std::make_shared<LetterCommunicator>(monitor, std::move(members));
    };
    detail::ProcessJob{
        .link = link, .describe_end = describe_end, .plan = {.backend = dist::Backend::nccl}, .open_world = open_world}
        .run(function, options);
  };
  if (how == "run") {
    dist::run(ranks, function, options);
  } else if (how == "copies") {
    detail::run_in_copies(ranks, run_rank);
  } else if (const auto launcher = detail::detect_launcher(detail::current_environment)) {
    run_rank(detail::link_by_rendezvous(*launcher, options.timeout_seconds), {});
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    const dist::RunOptions options{.device = DeviceType::cpu, .timeout_seconds = std::stod(words.at(3))};
    const int ranks = std::stoi(words.at(1));
    if (words.at(2) == "twice") launch(words[0], words[0] == "copies" ? ranks - 1 : ranks, "", options);
    launch(words[0], ranks, words[2], options);
    return 0;
  } catch (const detail::EchoedInputError&) {
    return 2;
  } catch (const std::exception& error) {
    say(text("error: {}", error.what()));
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
