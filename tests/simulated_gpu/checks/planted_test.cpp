// Faults that a GPU would show only now and then, planted to see that the simulator shows them.

#include "autograd/custom.h"
#include "autograd/graph.h"
#include "autograd/ops.h"
#include "core/stream.h"
#include "tests/simulated_gpu/simulator.h"
#include "tests/support/test.h"
#include "tests/tools/sandbox.h"

namespace planted_test {

using namespace tessera;

namespace {

const TensorOptions on_gpu{.device = Device::cuda()};

/// A round can be right by chance, as on a GPU.
int wrong_rounds(const std::function<bool(float value)>& is_right) {
  int wrong = 0;
  for (int round = 1; round <= 40; ++round) wrong += is_right(static_cast<float>(round)) ? 0 : 1;
  return wrong;
}

void require_crash(const std::string& scenario, const std::string& message) {
  const test::Result result = test::Sandbox().run(scenario, "", "simulated_job");
  CAPTURE(result.err);
  REQUIRE(result.status != 0);
  REQUIRE(test::contains(result.err, message));
}

}  // namespace

TEST_CASE("planted: a missing stream wait gives wrong results") {
  const Stream side(Device::cuda());
  const auto reads_result = [&](bool waits, float value) {
    const Tensor x = full({4}, value, on_gpu);
    if (waits) side.wait(Stream::current(Device::cuda()));
    const StreamGuard guard(side);
    return (x + 0)[0].item<float>() == value;
  };
  CHECK(wrong_rounds([&](float value) { return reads_result(true, value); }) == 0);
  CHECK(wrong_rounds([&](float value) { return reads_result(false, value); }) > 20);
}

TEST_CASE("planted: reusing memory that another stream still reads gives wrong results") {
  const Stream side(Device::cuda());
  const auto reads_result = [&](bool tells_allocator, float value) {
    Tensor x = full({4}, value, on_gpu);
    synchronize(Device::cuda());
    Tensor copy;
    {
      const StreamGuard guard(side);
      copy = (tells_allocator ? x : from_blob(x.data_ptr(), {4}, {.device = Device::cuda()})) + 0;
    }
    x = {};
    const Tensor next_user = full({4}, -1.0F, on_gpu);
    synchronize(Device::cuda());
    return copy[0].item<float>() == value;
  };
  CHECK(wrong_rounds([&](float value) { return reads_result(true, value); }) == 0);
  CHECK(wrong_rounds([&](float value) { return reads_result(false, value); }) > 20);
}

TEST_CASE("planted: a wrong device is refused or faults") {
  const Stream other(Device::cuda(1));
  const Tensor x = ones({4}, on_gpu);
  {
    const StreamGuard guard(Stream::from_native(Device::cuda(0), other.native_handle()));
    REQUIRE_ERROR(x + 1, "add", "cudaErrorInvalidResourceHandle");
  }
  require_crash("use-other-device", "add on device 0 used memory of device 1");
}

TEST_CASE("planted: a host read of device memory faults") {
  require_crash("read-on-host", "the host read or wrote device memory");
}

TEST_CASE("planted: waiting inside a capture fails it") {
  const bool waits_for_device = GENERATE(false, true);
  auto step = graph([&](const Tensor& x) {
    Tensor y = x + 1;
    custom_launch("impatient", {}, {y}, [=](const KernelArguments& arguments) {
      waits_for_device ? cudaDeviceSynchronize() : cudaStreamSynchronize(static_cast<cudaStream_t>(arguments.stream));
    });
    return y;
  });
  const auto repeat = [&] {
    for (int call = 0; call < 6; ++call) step(ones({4}, on_gpu));
  };
  REQUIRE_ERROR(repeat(), "impatient", "cudaErrorStreamCaptureUnsupported");
  // The device works on.
  test::require_close(ones({2}, on_gpu) + 1, {2, 2});
}

TEST_CASE("planted: a stale captured address faults") {
  require_crash("replay-stale-address", "used memory that has been freed");
}

TEST_CASE("planted: a deadlock is reported") { require_crash("wait-before-sending", "deadlock"); }

TEST_CASE("memory that nothing has written is NaN") { REQUIRE(std::isnan(empty({4}, on_gpu)[3].item<float>())); }

}  // namespace planted_test
