// Seeds, loaders and dropout on several ranks, against one rank.

#include "autograd/graph.h"
#include "autograd/recompute.h"
#include "tests/distributed/same_run_support.h"
#include "tools/trainer/evaluate.h"
#include "tools/trainer/trainer.h"

namespace same_run_seeds_test {

using namespace tessera;
using namespace tessera::test::same_run;
using data::Batch;

namespace {

enum class Loop : uint8_t { trainer, forward_backward, plain, plain_graph };

Tensor noisy(const Tensor& x) {
  const Tensor flattened = dropout(x.flatten(), 0.3).reshape(x.shape());
  return dropout(tanh(x), 0.5) + drop_path(flattened, 0.4) + 0.1 * randn_per_sample(x.shape(), x.options());
}

void add_noise(Batch& batch, const data::Draws& /*draws*/) {
  batch.tensors[0] = batch[0] + 0.1 * randn_per_sample(batch[0].shape(), batch[0].options());
}

void run_epoch(Loop loop, dist::Parallel& parallel, nn::Module& net, data::DataLoader& loader) {
  optim::SGD optimizer(net.parameters(), {.lr = 0.1});
  if (loop == Loop::trainer) {
    train::Trainer(parallel, optimizer, train::classification(), {.precision = train::Precision::fp64}).fit(loader);
    return;
  }
  const auto function = [&](const Batch& batch) {
    optimizer.zero_grad();
    if (loop == Loop::forward_backward) {
      parallel.forward_backward(batch, class_loss);
    } else {
      class_loss(net(batch[0]), batch).backward();
    }
    optimizer.step();
  };
  auto step = graph(function);
  for (const Batch& batch : loader) loop == Loop::plain_graph ? step(batch) : function(batch);
  RANK_REQUIRE(loop != Loop::plain_graph || step.stats().replays > 0);
}

/// The weights after an epoch of 64 shuffled and augmented samples, with dropout.
Tensor train_with_seed(uint64_t seed, Loop loop, const dist::Mesh& mesh, bool makes_loader_first) {
  manual_seed(seed);
  std::optional<data::DataLoader> loader;
  const auto make_loader = [&] {
    loader.emplace(data::TensorDataset(samples(64)), data::DataLoaderOptions{.batch_size = 8,
                                                                             .shuffle = true,
                                                                             .shard = shard_of(mesh),
                                                                             .device = mesh.all().device(),
                                                                             .transform = add_noise});
  };
  if (makes_loader_first) make_loader();
  const auto net = make_net(mesh.all().device(), noisy);
  dist::Parallel parallel = dist::parallelize(*net, mesh, {.plan = plan()});
  if (!makes_loader_first) make_loader();
  run_epoch(loop, parallel, *net, *loader);
  return weights_of(*net);
}

/// Every rank gets an InputError that holds `parts`.
void expect_refusal(const std::function<void()>& action, const std::vector<std::string>& parts) {
  const auto as_input_error = [&] {
    try {
      action();
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      throw std::logic_error(std::string("not an InputError: ") + error.what());
    }
  };
  test::expect_error(as_input_error, parts);
}

}  // namespace

TEST_CASE("seeds: ranks that are seeded differently train as one rank does with the first's seed", "[ranks][heavy]") {
  const Loop loop = GENERATE(Loop::trainer, Loop::forward_backward, Loop::plain, Loop::plain_graph);
  const auto axes = GENERATE(dist::MeshOptions{2, 1, 1}, dist::MeshOptions{2, 2, 1}, dist::MeshOptions{1, 1, 2});
  if (axes.pipeline > 1 && (loop == Loop::plain || loop == Loop::plain_graph)) return;
  const Tensor expected = train_with_seed(42, loop == Loop::plain_graph ? Loop::plain : loop, {}, true);
  test::on_ranks(ranks_of(axes), [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, axes);
    for (const bool makes_loader_first : {true, false}) {
      test::expect_match(train_with_seed(42 + group.rank(), loop, mesh, makes_loader_first), expected, rounding);
    }
  });
}

TEST_CASE("seeds: an epoch under the Trainer holds every sample once when each rank has its own seed", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    manual_seed(42 + group.rank());
    data::DataLoader loader(data::TensorDataset(samples(64)),
                            {.batch_size = 8, .shuffle = true, .shard = shard_of(mesh)});
    const auto net = make_net(group.device());
    dist::Parallel parallel = dist::parallelize(*net, mesh);
    optim::SGD optimizer(net->parameters());
    const Tensor seen = zeros({64});
    const auto counting = [&](const Tensor& logits, const Batch& batch) {
      for (const int64_t index : batch.indices) seen[index].add_(1);
      return class_loss(logits, batch);
    };
    train::Trainer(parallel, optimizer, {.loss = counting}, {.precision = train::Precision::fp64}).fit(loader);
    group.all_reduce(seen);
    RANK_REQUIRE(equal(seen, ones({64})));
    // What a user draws for each rank stays its own.
    RANK_REQUIRE(default_generator().seed() == 42U + group.rank());
  });
}

TEST_CASE("seeds: each Trainer takes the first rank's seed as it then is", "[ranks]") {
  const auto train_twice = [](const dist::Mesh& mesh) {
    manual_seed(1);
    const auto net = make_net(mesh.all().device(), noisy);
    dist::Parallel parallel = dist::parallelize(*net, mesh, {.plan = plan()});
    data::DataLoader loader(data::TensorDataset(samples(8)), {.batch_size = 4, .shuffle = true});
    for (const uint64_t seed : {10, 20}) {
      manual_seed(seed + mesh.all().rank());
      run_epoch(Loop::trainer, parallel, *net, loader);
    }
    return weights_of(*net);
  };
  const Tensor expected = train_twice({});
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    test::expect_match(train_twice(dist::Mesh(group, {.tensor = 2})), expected, rounding);
  });
}

TEST_CASE("seeds: loaders that would deal out different global batches are refused", "[ranks]") {
  const Loop loop = GENERATE(Loop::trainer, Loop::forward_backward, Loop::plain);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const int rank = group.rank();
    const auto expect_refused = [&](const std::function<data::DataLoader(data::DataLoaderOptions)>& make,
                                    const std::vector<std::string>& parts) {
      manual_seed(0);
      const auto net = make_net(group.device());
      dist::Parallel parallel = dist::parallelize(*net, mesh);
      const Tensor before = weights_of(*net);
      data::DataLoader loader =
          make({.batch_size = 8, .shuffle = true, .shard = shard_of(mesh), .device = group.device()});
      expect_refusal([&] { run_epoch(loop, parallel, *net, loader); }, parts);
      RANK_REQUIRE(equal(weights_of(*net), before));
    };
    const data::TensorDataset set(samples(64));
    using Options = data::DataLoaderOptions;
    expect_refused(
        [&](Options options) {
          options.seed = 42 + rank;
          return data::DataLoader(set, options);
        },
        {"seed", "42 on rank 0", "43 on rank 1"});
    expect_refused(
        [&](const Options& options) {
          manual_seed(7 + rank);
          return data::DataLoader(set, options);
        },
        {"seed", "7 on rank 0", "8 on rank 1"});
    expect_refused(
        [&](Options options) {
          options.batch_size += 2L * rank;
          return data::DataLoader(set, options);
        },
        {"batch_size", "8 on rank 0", "10 on rank 1"});
    expect_refused([&](const Options& options) { return data::DataLoader(data::Subset(set, 0, 64 - rank), options); },
                   {"number of samples", "64 on rank 0", "63 on rank 1"});
    expect_refused(
        [&](const Options& options) {
          Generator own(rank);
          return data::DataLoader(data::random_split(set, {48, 16}, own)[0], options);
        },
        {"random_split", "seed"});
    if (loop == Loop::trainer) return;
    expect_refused(
        [&](Options options) {
          options.shard.rank = 0;
          return data::DataLoader(set, options);
        },
        {"reads shard 0", "mesh.data().rank()"});
  });
}

TEST_CASE("seeds: tensor and pipeline ranks that get different samples are refused", "[ranks]") {
  const auto axes = GENERATE(dist::MeshOptions{1, 2, 1}, dist::MeshOptions{1, 1, 2});
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, axes);
    const auto with_model = [&](const std::function<void(dist::Parallel&, nn::Module&)>& use) {
      const auto net = make_net(group.device(), noisy);
      dist::Parallel parallel = dist::parallelize(*net, mesh, {.plan = plan()});
      use(parallel, *net);
    };
    with_model([&](dist::Parallel& parallel, nn::Module&) {
      const Batch own{.tensors = Batch{.tensors = samples(8)}.narrow(4L * group.rank(), 4).tensors};
      expect_refusal([&] { parallel.forward_backward(own, class_loss); }, {"tensor 0", "the same samples"});
      expect_refusal([&] { parallel.evaluate(own, {class_loss}); }, {"tensor 0", "the same samples"});
    });
    if (axes.pipeline > 1) return;
    with_model([&](dist::Parallel& parallel, nn::Module& net) {
      data::DataLoader by_world(data::TensorDataset(samples(8)),
                                {.batch_size = 4, .shard = {group.rank(), 2}, .device = group.device()});
      expect_refusal([&] { run_epoch(Loop::plain, parallel, net, by_world); }, {"shard", "1 of 2 on rank 1"});
    });
    with_model([&](dist::Parallel&, nn::Module& net) {
      manual_seed(group.rank());
      expect_refusal([&] { net(samples(4)[0].to(group.device())).sum().backward(); }, {"the seed of dropout"});
    });
  });
}

TEST_CASE("seeds: shares of different sizes must say where they lie", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto net = make_net(group.device());
    dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group));
    expect_refusal([&] { parallel.forward_backward({.tensors = samples(3 + group.rank())}, class_loss); },
                   {"3 on rank 0", "4 on rank 1", "global_size"});
  });
}

TEST_CASE("seeds: data ranks may each read data of their own in a plain loop", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    manual_seed(group.rank());
    data::DataLoader loader(data::TensorDataset(samples(7 + group.rank())),
                            {.batch_size = 4, .shuffle = true, .device = group.device()});
    const auto net = make_net(group.device());
    dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group));
    run_epoch(Loop::plain, parallel, *net, loader);
    RANK_REQUIRE(std::cmp_equal(loader.options().seed.value(), group.rank()));
  });
}

TEST_CASE("dropout: a plain loop on several ranks draws the masks of the same loop on one", "[ranks]") {
  const bool uses_loader = GENERATE(true, false);
  const bool graphs = GENERATE(false, true);
  // On three ranks the loader's shares are 3, 2 and 2, and in the short batch 2, 2 and 1.
  const int64_t batch_size = uses_loader ? 7 : 6;
  const int64_t count = uses_loader ? 12 : 6;
  const auto outputs_of = [&](const dist::Mesh& mesh, const std::function<void(const Tensor&, const Batch&)>& note) {
    const Device device = mesh.all().device();
    manual_seed(3);
    const auto net = make_net(device, [](const Tensor& x) { return recompute(noisy, x); });
    const dist::Parallel parallel = dist::parallelize(*net, mesh);
    const auto function = [&](const Tensor& x) {
      net->zero_grad();
      const Tensor y = dropout((*net)(x + rand_per_sample(x.shape(), x.options())), 0.25);
      y.sum().backward();
      return y.detach();
    };
    auto step = graph(function);
    data::DataLoader loader(data::TensorDataset(samples(count)),
                            {.batch_size = batch_size, .shard = shard_of(mesh), .device = device});
    const int64_t share = batch_size / mesh.data().size();
    const Batch by_hand = Batch{.tensors = samples(count)}.narrow(share * mesh.data().rank(), share).to(device);
    for (int number = 0; number < 12; ++number) {
      const Batch batch = uses_loader ? loader.next() : by_hand;
      note((graphs && mesh.all().size() > 1 ? step(batch[0]) : function(batch[0])).cpu(), batch);
    }
  };
  std::vector<Tensor> expected;
  outputs_of({}, [&](const Tensor& y, const Batch&) { expected.push_back(y); });
  test::on_ranks(3, [&](dist::ProcessGroup& group) {
    size_t step = 0;
    outputs_of(dist::Mesh(group), [&](const Tensor& y, const Batch& batch) {
      test::expect_close(y, expected[step++].narrow(0, batch.first_sample, batch.size()), {1e-10, 1e-10});
    });
  });
}

TEST_CASE("dropout: a plain loop draws one mask for a weight, which has no samples", "[ranks]") {
  const auto dropped_weight = [](const dist::Mesh& mesh) {
    manual_seed(3);
    const auto net = make_net(mesh.all().device());
    const dist::Parallel parallel = dist::parallelize(*net, mesh);
    return dropout(net->get_parameter("1.weight"), 0.5).detach().cpu();
  };
  const Tensor expected = dropped_weight({});
  test::on_ranks(
      2, [&](dist::ProcessGroup& group) { test::expect_close(dropped_weight(dist::Mesh(group)), expected, {0, 0}); });
}

TEST_CASE("dropout: recomputation repeats its masks after the loader has moved on", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto gradient = [&](bool recomputes) {
      manual_seed(3);
      const auto net = make_net(group.device(), noisy);
      net->get_submodule("2").set_recompute(recomputes);
      const dist::Parallel parallel = dist::parallelize(*net, mesh);
      data::DataLoader loader(data::TensorDataset(samples(9)),
                              {.batch_size = 5, .shard = shard_of(mesh), .device = group.device()});
      const Tensor loss = (*net)(loader.next()[0]).sum();
      loader.next();
      loss.backward();
      return parallel.full_grad(net->parameters()[0]);
    };
    RANK_REQUIRE(equal(gradient(true), gradient(false)));
  });
}

TEST_CASE("seeds: data ranks that number their own samples from 0 keep their own noise", "[ranks]") {
  const Loop loop = GENERATE(Loop::forward_backward, Loop::plain, Loop::plain_graph);
  const auto noise_of = [&](uint64_t seed, const dist::Mesh& mesh) {
    manual_seed(seed);
    const Tensor noise = zeros({4, 6}, {.dtype = DType::f64, .device = mesh.all().device()});
    const auto net = make_net(mesh.all().device(), [&](const Tensor& x) {
      return x + noise.copy_(randn_per_sample(x.shape(), x.options()));
    });
    dist::Parallel parallel = dist::parallelize(*net, mesh, {.plan = plan()});
    data::DataLoader own(data::TensorDataset(samples(20)), {.batch_size = 4, .device = mesh.all().device()});
    const auto function = [&](const Batch& batch) {
      net->zero_grad();
      class_loss((*net)(batch[0]), batch).backward();
    };
    auto step = graph(function);
    std::vector<Tensor> drawn;
    for (Batch batch : own) {
      const SamplePositionGuard position(batch.position());
      if (loop == Loop::forward_backward) {
        batch.global_size *= mesh.data().size();
        parallel.forward_backward(batch, class_loss);
      } else {
        loop == Loop::plain ? function(batch) : step(batch);
      }
      drawn.push_back(noise.clone());
    }
    return cat(drawn);
  };
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .tensor = 2});
    const Tensor expected = noise_of(42 + 2 * mesh.data().rank(), dist::Mesh(group.subgroup({group.rank()})));
    RANK_REQUIRE(equal(noise_of(42 + group.rank(), mesh), expected));
  });
}

TEST_CASE("seeds: shares of different sizes need no global_size where they are weighted without it", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto net = make_net(group.device());
    const Batch whole = Batch{.tensors = samples(7)}.to(group.device());
    const Tensor expected = class_loss((*net)(whole[0]), whole);
    expected.backward();
    const Tensor gradient = net->parameters()[0].grad().clone();

    dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group));
    const Batch own{.tensors = whole.narrow(3L * group.rank(), 3 + group.rank()).tensors};
    const dist::PassOptions options{.loss_terms = [](const Batch& b) { return (b[1] >= 0).sum(); }};
    test::expect_match(parallel.forward_backward(own, class_loss, options), expected, rounding);
    test::expect_match(parallel.full_grad(net->parameters()[0]), gradient, rounding);
    test::expect_match(parallel.evaluate(own, {class_loss})[0], expected, rounding);
  });
}

}  // namespace same_run_seeds_test
