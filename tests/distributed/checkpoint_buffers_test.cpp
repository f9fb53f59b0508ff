// Buffers that the stages of a pipeline change.
#include "autograd/ops.h"
#include "distributed/checkpoint.h"
#include "distributed/parallel.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "tests/distributed/ranks.h"

namespace checkpoint_buffers_test {

using namespace tessera;

namespace {

/// Counts the samples that it sees in training.
struct Counter : nn::Module {
  explicit Counter(bool assigns) : assigns(assigns) {}

  Tensor forward(const Tensor& x) override {
    if (!is_training()) return x;
    if (assigns) {
      seen = seen + x.size(0);
    } else {
      seen.add_(x.size(0));
    }
    return x;
  }

  bool assigns;
  Tensor& seen = buffer("seen", zeros({1}));
};

void pass_four_samples(dist::Parallel& parallel) {
  parallel.forward_backward({.tensors = {ones({4, 2})}}, [](const Tensor& y, const data::Batch&) { return y.mean(); });
}

}  // namespace

TEST_CASE("A buffer is saved as its stage left it, whether edited or assigned to", "[ranks][checkpoint]") {
  const bool assigns = GENERATE(false, true);
  const test::TempDir temp;
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const std::filesystem::path folder = test::shared_path(group, temp.path());
    nn::Sequential net;
    for (int stage = 0; stage < 2; ++stage) {
      net.append<nn::Linear>(2, 2);
      net.append<Counter>(assigns);
    }
    dist::Parallel parallel = dist::parallelize(net, dist::Mesh(group, {.pipeline = 2}));
    dist::Checkpointer checkpoints(folder, group);
    pass_four_samples(parallel);
    checkpoints.add("model", net).save(1);
    pass_four_samples(parallel);
    pass_four_samples(parallel);
    checkpoints.load_latest();
    pass_four_samples(parallel);
    const StateDict state = net.state_dict();
    for (const char* name : {"1.seen", "3.seen"}) test::expect_close(state.at(name), std::vector<double>{8});
    group.barrier();
  });
}

TEST_CASE("A buffer that two stages share may be read, but not changed", "[checkpoint]") {
  const bool assigns = GENERATE(false, true);
  const auto run = [&](bool is_training) {
    test::on_ranks(2, [&](dist::ProcessGroup& group) {
      nn::Sequential net;
      const auto counter = std::make_shared<Counter>(assigns);
      for (int stage = 0; stage < 2; ++stage) {
        net.append<nn::Linear>(2, 2);
        net.push_back(counter);
      }
      net.train(is_training);
      dist::Parallel parallel = dist::parallelize(net, dist::Mesh(group, {.pipeline = 2}));
      pass_four_samples(parallel);
    });
  };
  run(false);
  REQUIRE_ERROR(run(true), "'1.seen'", "several stages");
}

}  // namespace checkpoint_buffers_test
