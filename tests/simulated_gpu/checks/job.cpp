// simulated_job SCENARIO: what the simulator's tests run in processes of their own, because it crashes or has ranks.

#include <sys/syscall.h>
#include <unistd.h>

#include <iostream>
#include <map>
#include <thread>

#include "autograd/graph.h"
#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "core/stream.h"
#include "distributed/distributed.h"
#include "tests/simulated_gpu/simulator.h"

using namespace tessera;
using detail::fail;
using test::simulated::counts;

namespace {

thread_local int sleeps = 0;

const TensorOptions on_gpu{.device = Device::cuda()};

void on_two_gpus(const std::function<void(dist::World&)>& function) { dist::run(2, function, {.timeout_seconds = 60}); }

void sum_ones(const dist::ProcessGroup& group) {
  const Tensor x = ones({4}, {.device = group.device()});
  group.all_reduce(x).wait();
  if (x[0].item<int>() != group.size()) fail("the sum is {}", x[0].item<int>());
}

// Planted faults.

void read_on_host() { std::cout << *static_cast<float*>(ones({4}, on_gpu).data_ptr()); }

void use_other_device() {
  const Tensor x = ones({4}, {.device = Device::cuda(1)});
  std::cout << (from_blob(x.data_ptr(), {4}, {.device = Device::cuda()}) + 1).sum().item<float>();
}

void replay_stale_address() {
  void* memory = nullptr;
  cudaMalloc(&memory, 16);
  const Tensor x = from_blob(memory, {4}, {.device = Device::cuda()}).fill_(1);
  auto step = graph([&](const Tensor& y) { return x + y; });
  while (counts().graph_launches == 0) step(ones({4}, on_gpu)).sum().item<float>();
  cudaFree(memory);
  std::cout << step(ones({4}, on_gpu)).sum().item<float>();
}

/// Each rank waits for its device while a receive is queued there, and sends only afterwards.
void wait_before_sending() {
  on_two_gpus([](dist::World& world) {
    const Tensor in = zeros({4}, {.device = world.device()});
    // The first round connects the ranks.
    for (const bool waits : {false, true}) {
      dist::Work receiving = world.recv(in, 1 - world.rank());
      if (waits) {
        test::simulated::settings().deadlock_seconds = 1;
        synchronize(world.device());
      }
      world.send(ones_like(in), 1 - world.rank()).wait();
      receiving.wait();
    }
  });
}

// What must hold.

void keep_to_own_gpu() {
  on_two_gpus([](dist::World& world) {
    sum_ones(world);
    const Event event(Stream::current(world.device()));
    std::thread([&] { event.is_done(); }).join();
    std::thread([&] { event.synchronize(); }).join();
    if (counts().contexts != 1U << world.rank()) fail("it has contexts on the devices {:b}", counts().contexts.load());
  });
}

void never_sleep() {
  on_two_gpus([](dist::World& world) {
    sum_ones(world);
    sleeps = 0;
    for (int call = 0; call < 20; ++call) sum_ones(world);
    if (sleeps > 0) fail("20 collectives slept {} times", sleeps);
    if (counts().timed_events > 0) fail("collectives made {} timed events", counts().timed_events.load());
  });
}

void open_many_communicators() {
  on_two_gpus([](dist::World& world) {
    sum_ones(world);
    const Tensor x = ones({4}, {.device = world.device()});
    (world.rank() == 0 ? world.send(x, 1) : world.recv(x, 0)).wait();
    sum_ones(world.subgroup({0, 1}));
  });
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): it stands in front of the C library's.
extern "C" int nanosleep(const timespec* time, timespec* rest) {
  ++sleeps;
  return static_cast<int>(syscall(SYS_nanosleep, time, rest));
}

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> scenarios{{"read-on-host", read_on_host},
                                                    {"use-other-device", use_other_device},
                                                    {"replay-stale-address", replay_stale_address},
                                                    {"wait-before-sending", wait_before_sending},
                                                    {"keep-to-own-gpu", keep_to_own_gpu},
                                                    {"never-sleep", never_sleep},
                                                    {"open-many-communicators", open_many_communicators}};
  try {
    scenarios.at(argc == 2 ? argv[1] : "")();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
