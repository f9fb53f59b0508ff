// The program under the simulator's most hostile settings.

#include "tests/tools/reference_run.h"

namespace training_test {

using namespace tessera::test;

namespace {

const std::string tiny_vit =
    "train --model vit --depth 4 --width 8 --heads 2 --patch-size 16 --data shapes --precision fp32 --steps 6 "
    "--batch-size 8 --eval-batches 1 --eval-batch-size 8 --optimizer sgd --lr 0.01 --timeout 60 --device cpu";

}  // namespace

TEST_CASE("No pipeline schedule deadlocks when every launch waits for the whole device") {
  const Sandbox box;
  const Reference cpu(box, tiny_vit);
  for (const std::string layout : {"--pp 2 --pp-schedule gpipe", "--pp 2 --pp-schedule 1f1b",
                                   "--pp 4 --pp-schedule 1f1b", "--pp 2 --pp-schedule interleaved"}) {
    cpu.require_match("--device cuda --micro-batch-size 1 " + layout, in_fp32,
                      "env TESSERA_SIMULATED_WAITS=always TESSERA_SIMULATED_DEADLOCK_SECONDS=30");
  }
}

TEST_CASE("Training carries on when the device is full at first and the allocator must empty its cache") {
  const Sandbox box;
  const Reference cpu(box, tiny_vit);
  for (const std::string layout : {"--mode graph", "--ranks 4 --pp 2 --zero 3 --micro-batch-size 2"}) {
    cpu.require_match("--device cuda " + layout, in_fp32, "env TESSERA_SIMULATED_FAIL_EVERY=2");
  }
}

}  // namespace training_test
