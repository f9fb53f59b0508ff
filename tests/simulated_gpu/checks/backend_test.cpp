// What the CUDA and NCCL backends ask of their libraries, which only the simulator can see.

#include <unistd.h>

#include <future>

#include "autograd/graph.h"
#include "autograd/ops.h"
#include "core/dispatch/context.h"
#include "core/memory.h"
#include "data/loader.h"
#include "distributed/distributed.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/sgd.h"
#include "tests/simulated_gpu/simulator.h"
#include "tests/support/test.h"
#include "tests/tools/sandbox.h"
#include "tools/trainer/trainer.h"

namespace backend_test {

using namespace tessera;
using test::simulated::counts;

namespace {

const TensorOptions on_gpu{.device = Device::cuda()};

void require_success(const std::string& scenario, const std::string& launcher = "") {
  const test::Result result = test::Sandbox().run(scenario, launcher, "simulated_job");
  CAPTURE(result.err);
  REQUIRE(result.status == 0);
}

data::DataLoader loader_of(int64_t samples, std::optional<Device> device = {}) {
  const std::vector tensors{arange(4.0 * samples).view({samples, 4}), zeros({samples}, {.dtype = DType::i64})};
  return data::DataLoader(std::make_shared<data::TensorDataset>(tensors),
                          {.batch_size = 2, .shuffle = false, .device = device, .keep_on_device = false});
}

/// Holds up the current stream, as a long step would, until it is destroyed.
class BusyStream {
 public:
  BusyStream() {
    test::simulated::launch_collective(
        0, nullptr, [started = started_](std::function<void()> finish) { started->set_value(std::move(finish)); });
  }
  ~BusyStream() { started_->get_future().get()(); }
  BusyStream(const BusyStream&) = delete;
  BusyStream& operator=(const BusyStream&) = delete;

 private:
  std::shared_ptr<std::promise<std::function<void()>>> started_ =
      std::make_shared<std::promise<std::function<void()>>>();
};

}  // namespace

TEST_CASE("A rank makes a context only on its own GPU, from any thread") { require_success("keep-to-own-gpu"); }

TEST_CASE("Collectives neither sleep nor make timed events") { require_success("never-sleep"); }

TEST_CASE("Each communicator gets an id of its own, also when NCCL_COMM_ID is set") {
  require_success("open-many-communicators", "env NCCL_COMM_ID=127.0.0.1:" + std::to_string(getpid()));
}

TEST_CASE("A Trainer leaves its model on the device that it is on") {
  const Device device = GENERATE(Device::cpu(), Device::cuda(1));
  nn::Linear model(4, 2);
  model.to(device);
  optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  data::DataLoader loader = loader_of(4);
  train::Trainer(model, optimizer, train::classification(), {.steps = 2}).fit(loader);
  CHECK(model.weight.device() == device);
  CHECK(memory_stats(Device::cuda(0)).peak_allocated_bytes == 0);
}

TEST_CASE("The program allocates nothing on a GPU that --device does not name") {
  // Every allocation on a GPU would fail.
  const test::Result result =
      test::Sandbox().run("train --model convnet --data shapes --steps 4 --batch-size 4 --eval-batches 1 --device cpu",
                          "env TESSERA_SIMULATED_MEMORY_MIB=0");
  CAPTURE(result.err);
  REQUIRE(result.status == 0);
}

TEST_CASE("The CUDA graphs of one step share their workspaces") {
  const auto reserved_by = [](int segments) {
    detail::Context own;
    const detail::ContextGuard guard(own);
    const Tensor on_host = ones({8, 8});
    auto step = graph([&](Tensor x) {
      // An upload ends a CUDA graph.
      for (int segment = 0; segment < segments; ++segment) x = matmul(x, (on_host / 8).to(x.device()));
      return x;
    });
    const int64_t before = counts().graph_launches;
    for (int call = 0; call < 4; ++call) test::require_close(step(ones({8, 8}, on_gpu)), ones({8, 8}));
    REQUIRE(counts().graph_launches - before == segments);
    return memory_stats(Device::cuda()).reserved_bytes;
  };
  CHECK(reserved_by(12) == reserved_by(1));
}

TEST_CASE("Ordering streams and uploading make no timed events, and no host waits") {
  const int64_t events = counts().timed_events;
  const int64_t waits = counts().host_waits;
  const Stream side(Device::cuda());
  const Tensor x = ones({4}).to(Device::cuda());
  side.wait(Stream::current(Device::cuda()));
  CHECK(counts().timed_events == events);
  CHECK(counts().host_waits == waits);
  REQUIRE_ERROR(Event(side).seconds_since(Event::without_timing(side)), "seconds_since", "without_timing");
}

TEST_CASE("A loader uploads the next batch while the step before it still runs") {
  const detail::ScopedValue no_waits(test::simulated::settings().waits, test::simulated::Settings::Waits::never);
  const detail::ScopedValue impatient(test::simulated::settings().deadlock_seconds, 20);
  data::DataLoader loader = loader_of(12, Device::cuda());
  const Stream observer(Device::cuda());
  data::Batch batch = loader.next();
  for (int step = 1; step < 6; ++step) {
    const BusyStream busy;
    const Tensor result = batch[0] + 1;
    batch = {};
    batch = loader.next();

    const StreamGuard guard(observer);
    const Tensor arrived = from_blob(batch[0].data_ptr(), {}, {.device = Device::cuda()});
    // The simulator gets round to unrelated streams only when the host is quiet.
    for (int attempt = 0; attempt < 100 && arrived.item<float>() != 8 * step; ++attempt) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    REQUIRE(arrived.item<float>() == 8 * step);
  }
}

TEST_CASE("A copy between GPUs goes straight from one to the other where it can") {
  const Tensor x = arange(3.0).to(Device::cuda(0));
  const int64_t staged = counts().staged_peer_copies;
  for (int round = 0; round < 2; ++round) test::require_close(x.to(Device::cuda(1)).to(Device::cuda(0)), {0, 1, 2});
  CHECK(counts().staged_peer_copies == staged);
  test::require_close(x.to(Device::cuda(4)), {0, 1, 2});
  CHECK(counts().staged_peer_copies == staged + 1);
}

TEST_CASE("Offloading downloads to pinned memory, and waits once in a step") {
  nn::Sequential model;
  for (int layer = 0; layer < 6; ++layer) model.append<nn::Linear>(16, 16);
  const dist::Parallel parallel = dist::parallelize(model, {}, {.zero_stage = 1, .bucket_size = 256, .offload = true});
  optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  const auto step = [&] {
    optimizer.zero_grad();
    model(ones({2, 16}, on_gpu)).sum().backward();
    optimizer.step();
  };
  step();
  const int64_t pageable = counts().pageable_bytes;
  const int64_t waits = counts().host_waits;
  step();
  CHECK(counts().pageable_bytes == pageable);
  CHECK(counts().host_waits == waits + 1);
}

}  // namespace backend_test
