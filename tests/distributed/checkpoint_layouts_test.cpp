// Checkpoints and plain files that move between layouts.
#include <random>

#include "autograd/ops.h"
#include "data/loader.h"
#include "distributed/checkpoint.h"
#include "distributed/parallel.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "nn/normalization.h"
#include "optim/adam.h"
#include "optim/schedule.h"
#include "optim/weight_average.h"
#include "tests/distributed/ranks.h"

namespace checkpoint_layouts_test {

using namespace tessera;
namespace fs = std::filesystem;

namespace {

struct Layout {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
  int zero_stage = 0;
  int zero_group = 0;
  bool offload = false;
  DType dtype = DType::f64;
  bool masters = true;

  int ranks() const { return data * tensor * pipeline; }
};

/// Five rows do not divide among four ranks, three biases leave one with none, and one layer is frozen.
struct Net : nn::Sequential {
  explicit Net(const Layout& layout) {
    append<nn::Linear>(6, 8);
    append<nn::Tanh>();
    append<nn::Linear>(8, 5);
    append<nn::Dropout>(0.25);
    append<nn::Linear>(5, 12).requires_grad_(false);
    append<nn::Tanh>();
    append<nn::Linear>(12, 3);
    to(layout.dtype, {.master_weights = layout.masters});
  }
};

dist::Parallel spread(Net& net, const dist::ProcessGroup& group, const Layout& layout) {
  const dist::Mesh mesh(group, {.tensor = layout.tensor, .pipeline = layout.pipeline});
  dist::ParallelOptions options{.zero_stage = layout.zero_stage,
                                .zero_group = layout.zero_group,
                                .bucket_size = 70,
                                .whole_tensor_size = 0,
                                .offload = layout.offload};
  if (layout.tensor > 1) {
    options.plan = {
        {"0", dist::column({.n_cast = 2})}, {"2", dist::row({.n_cast = 2})}, {"4", dist::column()}, {"6", dist::row()}};
  }
  return dist::parallelize(net, mesh, options);
}

data::DataLoader make_loader(const dist::Mesh& mesh, DType dtype) {
  Generator source(1);
  const data::TensorDataset points({randn({40, 6}, {}, source).to(dtype), randint(0, 3, {40}, {}, source)});
  return data::DataLoader(points, {.batch_size = 12,
                                   .shuffle = true,
                                   .shard = {mesh.data().rank(), mesh.data().size()},
                                   .device = mesh.all().device()});
}

struct Training {
  Training(const dist::ProcessGroup& group, const Layout& layout, const fs::path& folder)
      : net(layout),
        parallel(spread(net, group, layout)),
        loader(make_loader(parallel.mesh(), layout.dtype)),
        checkpoints(folder, group) {
    checkpoints.add("model", net).add("average", average).add("optimizer", optimizer);
    checkpoints.add("scheduler", scheduler).add("loader", loader);
  }

  /// Leaves the gradients set.
  void run(int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      parallel.forward_backward(loader.next(), [](const Tensor& logits, const data::Batch& batch) {
        return cross_entropy(logits, batch[1]);
      });
      optimizer.step();
      scheduler.step();
      average.update();
    }
  }

  /// Gathered in memory, which shares no code with the files.
  StateDict state() const {
    StateDict all;
    const auto take = [&](const std::string& prefix, const StateDict& state) {
      for (const auto& [key, tensor] : state) all[prefix + key] = tensor.to(Device::cpu()).clone();
    };
    take("model.", net.state_dict());
    take("average.", average.state_dict());
    take("optimizer.", optimizer.state_dict());
    take("scheduler.", scheduler.state_dict());
    take("loader.", loader.state_dict());
    return all;
  }

  Net net;
  dist::Parallel parallel;
  optim::AdamW optimizer{net.parameters(), {.lr = 0.05}};
  optim::LRScheduler scheduler{optimizer, optim::cosine_schedule(10)};
  optim::WeightAverage average{net, {.decay = 0.5}};
  data::DataLoader loader;
  dist::Checkpointer checkpoints;
};

/// A bound of 0 asks for equal values.
void expect_state(const StateDict& actual, const StateDict& expected, double bound = 0) {
  RANK_REQUIRE(actual.size() == expected.size());
  for (const auto& [key, tensor] : expected) {
    RANK_REQUIRE(actual.at(key).dtype() == tensor.dtype());
    test::expect_match(actual.at(key), tensor, bound, key);
  }
}

/// Saves after three steps, and checks each other layout's loaded state and, given a bound, its next five steps.
void check_moves(const Layout& from, const std::vector<Layout>& others, std::optional<double> bound) {
  const test::TempDir temp;
  test::on_ranks(from.ranks(), [&](dist::ProcessGroup& group) {
    const fs::path folder = test::shared_path(group, temp.path());
    manual_seed(3);
    Training training(group, from, folder);
    training.run(3);
    const StateDict saved = training.state();
    training.checkpoints.save(3);
    training.run(5);  // While it is written.
    training.checkpoints.wait();
    const StateDict later = training.state();
    if (group.rank() != 0) return;
    save_safetensors(saved, folder / "saved.safetensors");
    save_safetensors(later, folder / "later.safetensors");
  });
  for (const Layout& to : others) {
    INFO("to data " << to.data << ", tensor " << to.tensor << ", pipeline " << to.pipeline << ", stage "
                    << to.zero_stage);
    test::on_ranks(to.ranks(), [&](dist::ProcessGroup& group) {
      const fs::path folder = test::shared_path(group, temp.path());
      manual_seed(99);
      Training training(group, to, folder);
      training.run(1);
      RANK_REQUIRE(training.checkpoints.load_latest().value().step == 3);
      RANK_REQUIRE(training.loader.step() == 3);
      expect_state(training.state(), load_safetensors(folder / "saved.safetensors"));
      training.run(5);
      if (bound) expect_state(training.state(), load_safetensors(folder / "later.safetensors"), *bound);
      group.barrier();
    });
  }
}

}  // namespace

TEST_CASE("A run saved on four ranks at stage 3 goes on with one, two or three", "[ranks][checkpoint]") {
  check_moves({.data = 4, .zero_stage = 3}, {{}, {.data = 2, .zero_stage = 3}, {.data = 3, .zero_stage = 3}}, 1e-8);
}

TEST_CASE("A run resumed on its own layout stays bit-equal", "[ranks][checkpoint]") {
  for (const Layout& layout : {Layout{.data = 4, .zero_stage = 3, .dtype = DType::f32},
                               Layout{.data = 2, .zero_stage = 1, .dtype = DType::bf16},
                               Layout{.data = 2, .zero_stage = 2, .offload = true, .dtype = DType::f16},
                               Layout{.data = 2, .dtype = DType::bf16, .masters = false}}) {
    check_moves(layout, {layout}, 0);
  }
}

TEST_CASE("A checkpoint moves between three axes with ZeRO-3 and one rank", "[ranks][checkpoint]") {
  const Layout three_axes{.data = 2, .tensor = 2, .pipeline = 2, .zero_stage = 3};
  check_moves(three_axes, {{}}, 1e-8);
  check_moves({}, {three_axes}, 1e-8);
}

TEST_CASE("A checkpoint moves between seeded random layouts", "[ranks][checkpoint][heavy]") {
  std::mt19937 random(5);
  const auto pick = [&](int count) { return static_cast<int>(random() % static_cast<unsigned>(count)); };
  const auto draw = [&] {
    Layout layout{.tensor = 1 + pick(2), .pipeline = 1 + pick(2), .zero_stage = pick(4), .offload = pick(4) == 0};
    layout.data = 1 + pick(std::min(4, 8 / layout.ranks()));
    layout.zero_group = layout.data == 4 ? 2 * pick(2) : 0;
    return layout;
  };
  for (int round = 0; round < 6; ++round) {
    INFO("round " << round);
    const Layout from = draw();
    check_moves(from, {draw(), draw()}, 1e-8);
  }
}

TEST_CASE("Masters of 16-bit weights load into an f32 model, and the reverse", "[ranks][checkpoint]") {
  check_moves({.data = 2, .zero_stage = 3, .dtype = DType::bf16}, {{.dtype = DType::f32}}, {});
  check_moves({.dtype = DType::f32}, {{.data = 3, .zero_stage = 1, .dtype = DType::bf16}}, {});
}

TEST_CASE("A rank writes and reads little more than its own part", "[ranks][checkpoint]") {
  constexpr int64_t model_bytes = int64_t{512} * 512 * 4;
  constexpr int64_t block_bytes = 16384;
  const test::TempDir temp;
  for (const int ranks : {4, 3, 1, 4}) {
    test::on_ranks(ranks, [&](dist::ProcessGroup& group) {
      const fs::path folder = test::shared_path(group, temp.path());
      nn::Linear layer(512, 512, {.bias = false});
      const dist::Parallel parallel = dist::parallelize(layer, dist::Mesh(group), {.zero_stage = 3});
      dist::Checkpointer checkpoints(folder, group);
      checkpoints.add("model", layer);
      if (const auto loaded = checkpoints.load_latest()) {
        RANK_REQUIRE(std::abs(loaded->bytes_read - (model_bytes / ranks)) <= (2 * block_bytes) + 1024);
      }
      checkpoints.save(0);
      checkpoints.wait();
      const fs::path own = folder / "step-00000000" / ("rank-0000" + std::to_string(group.rank()) + ".safetensors");
      RANK_REQUIRE(std::abs(static_cast<int64_t>(fs::file_size(own)) - (model_bytes / ranks)) <= 2048);
      group.barrier();
    });
  }
}

TEST_CASE("Plain files pass between spread models, and equal an export", "[ranks][checkpoint]") {
  const test::TempDir temp;
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    const fs::path folder = test::shared_path(group, temp.path());
    manual_seed(3);
    Training source(group, {.data = 2, .tensor = 2, .zero_stage = 3}, folder);
    source.run(1);
    const StateDict expected = source.net.state_dict();
    dist::save_model(source.net, folder / "model.safetensors", group, {.metadata = {{"a", "1"}}});
    expect_state(load_safetensors(folder / "model.safetensors"), expected);

    source.checkpoints.save(1, {.metadata = {{"a", "1"}}});
    source.checkpoints.wait();
    if (group.rank() == 0) {
      dist::export_checkpoint(folder, folder / "exported.safetensors");
      expect_state(load_safetensors(folder / "exported.safetensors"), expected);
    }

    for (const Layout& layout : {Layout{.data = 4, .zero_stage = 3}, Layout{.tensor = 2, .pipeline = 2}}) {
      Net target(layout);
      const dist::Parallel parallel = spread(target, group, layout);
      dist::load_model(target, folder / "model.safetensors", group);
      expect_state(target.state_dict(), expected);
      RANK_REQUIRE_ERROR(dist::load_model(target, folder / "none", group), "No such file");
      RANK_REQUIRE_ERROR(dist::save_model(target, folder / "none" / "file", group), "cannot write");
      RANK_REQUIRE_ERROR(dist::Checkpointer(folder / "alone").add("model", target).save(0), "distributed over 4 ranks");
    }
    group.barrier();
  });
}

TEST_CASE("Buffers of a spread model are the first rank's", "[ranks][checkpoint]") {
  const test::TempDir temp;
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const fs::path folder = test::shared_path(group, temp.path());
    nn::BatchNorm1d norm(1);
    const dist::Parallel parallel = dist::parallelize(norm, dist::Mesh(group), {.zero_stage = 3});
    const Tensor input = full({4, 1}, 10.0 + group.rank(), {.device = group.device()});
    norm(input);
    dist::Checkpointer checkpoints(folder, group);
    checkpoints.add("model", norm).save(1);
    norm(input);
    checkpoints.load_latest();
    test::expect_close(norm.buffers().front(), std::vector<double>{1});
    group.barrier();
  });
}

TEST_CASE("Generators that differ between ranks stay apart", "[ranks][checkpoint]") {
  const test::TempDir temp;
  for (const int ranks : {2, 3}) {
    test::on_ranks(ranks, [&](dist::ProcessGroup& group) {
      const auto rank = static_cast<uint64_t>(group.rank());
      const bool saves = ranks == 2;
      default_generator() = saves ? Generator(7, 40) : Generator(8);
      Generator own = saves ? Generator(~rank, 10 + rank) : Generator(100 + rank);
      dist::Checkpointer checkpoints(test::shared_path(group, temp.path()), group);
      checkpoints.add("own", own);
      if (saves) checkpoints.save(1);
      checkpoints.load_latest();
      RANK_REQUIRE(default_generator().seed() == 7 && default_generator().offset() == 40);
      RANK_REQUIRE(own.seed() == (rank < 2 ? ~rank : 102) && own.offset() == (rank < 2 ? 10 + rank : 0));
      group.barrier();
    });
  }
}

}  // namespace checkpoint_layouts_test
