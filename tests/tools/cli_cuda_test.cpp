// The program on GPUs, against itself on the CPU, on the real CIFAR-10.

#include <fmt/core.h>

#include "tests/tools/reference_run.h"

namespace cli_cuda_test {

using namespace tessera::test;

namespace {

const std::string small_vit = "vit --depth 4 --width 32 --heads 2 --patch-size 8";

Reference on_cpu(const Sandbox& box, const std::string& model, const std::string& precision) {
  data_dir();
  return {box, "train --data cifar10 --steps 8 --batch-size 16 --optimizer sgd --lr 0.01 --eval-batches 1 " +
                   ("--eval-batch-size 32 --device cpu --precision " + precision + " --model " + model)};
}

Bounds bounds_for(const std::string& precision) { return precision == "fp32" ? in_fp32 : in_fp16; }

void require_layouts_match(const std::string& precision, const std::string& mode) {
  const Sandbox box;
  const Reference cpu = on_cpu(box, small_vit, precision);
  for (const std::string layout :
       {"--ranks 2 --zero 3", "--tp 2", "--pp 2 --micro-batch-size 4 --pp-schedule gpipe",
        "--pp 2 --micro-batch-size 4 --pp-schedule 1f1b", "--pp 2 --micro-batch-size 4 --pp-schedule interleaved"}) {
    cpu.require_match(fmt::format("--device cuda --mode {} {}", mode, layout), bounds_for(precision));
  }
}

}  // namespace

TEST_CASE("Training on a GPU matches the CPU, eagerly and in graph mode", "[cuda][cifar]") {
  const std::string model = GENERATE(as<std::string>(), "mlp", "convnet", small_vit);
  const std::string precision = GENERATE("fp32", "bf16");
  const Sandbox box;
  const Reference cpu = on_cpu(box, model, precision);
  for (const std::string mode : {"eager", "graph"}) {
    cpu.require_match("--device cuda --mode " + mode, bounds_for(precision));
  }
}

TEST_CASE("Training over NCCL matches the CPU under ZeRO-3, tensor parallelism and each schedule", "[cuda][cifar]") {
  require_layouts_match("fp32", "eager");
  require_layouts_match("bf16", "graph");
}

TEST_CASE("Training over NCCL matches the CPU in the other two modes", "[.slow][cuda][cifar]") {
  require_layouts_match("fp32", "graph");
  require_layouts_match("bf16", "eager");
}

}  // namespace cli_cuda_test
