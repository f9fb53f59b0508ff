// Weights that are sharded or split, used outside their modules.

#include "autograd/graph.h"
#include "tests/distributed/same_run_support.h"
#include "tools/trainer/trainer.h"

namespace same_run_weights_test {

using namespace tessera;
using namespace tessera::test::same_run;
using data::Batch;

namespace {

enum class Use : uint8_t {
  in_loss_function,
  after_forward,
  before_forward,
  own_backward,  ///< After the data's loss has had its own.
  on_input,
};

/// What a graph records.
enum class Recorded : uint8_t { nothing, step, passes };

Tensor penalty(const nn::ModuleBase& net, bool is_of_all) {
  Tensor total = square(net.get_parameter("1.weight")).sum();
  for (const Tensor& parameter : is_of_all ? net.parameters() : std::vector<Tensor>()) total = total + parameter.norm();
  return 0.05 * total;
}

Tensor train_with_penalty(const dist::Mesh& mesh, int zero_stage, Use use, Recorded recorded, bool is_of_all) {
  const Device device = mesh.all().device();
  manual_seed(1);
  const auto net = make_net(device);
  dist::Parallel parallel = dist::parallelize(*net, mesh, {.zero_stage = zero_stage, .whole_tensor_size = 0});
  optim::SGD optimizer(net->parameters(), {.lr = 0.1, .momentum = 0.9});
  const auto loss = [&](const Tensor& y, const Batch& batch) {
    return class_loss(y, batch) + penalty(*net, is_of_all);
  };
  const auto passes = [&](const Batch& batch) {
    optimizer.zero_grad();
    if (use == Use::in_loss_function) {
      parallel.forward_backward(batch, loss, {.micro_batch_size = 2});
    } else if (use == Use::after_forward) {
      loss((*net)(batch[0]), batch).backward();
    } else if (use == Use::before_forward) {
      const Tensor first = penalty(*net, is_of_all);
      (first + class_loss((*net)(batch[0]), batch)).backward();
    } else if (use == Use::own_backward) {
      class_loss((*net)(batch[0]), batch).backward();
      penalty(*net, is_of_all).backward();
    } else {
      class_loss((*net)(batch[0] + net->get_parameter("0.weight")[0]), batch).backward();
    }
    if (recorded != Recorded::passes) optimizer.step();
  };
  auto graphed = graph(passes);
  data::DataLoader loader(data::TensorDataset(samples(64)),
                          {.batch_size = 8, .shard = shard_of(mesh), .device = device});
  std::vector<Tensor> notes;
  for (const Batch& batch : loader) {
    recorded == Recorded::nothing ? passes(batch) : graphed(batch);
    if (recorded == Recorded::passes) optimizer.step();
    if (batch.step != 6) continue;
    notes.push_back(parallel.evaluate(batch, {loss})[0].cpu().reshape({1}));
    const NoGradGuard no_grad;
    notes.push_back(penalty(*net, true).cpu().reshape({1}));
  }
  RANK_REQUIRE(recorded != Recorded::step || graphed.stats().replays > 0);
  notes.push_back(weights_of(*net));
  return cat(notes);
}

}  // namespace

TEST_CASE("zero 3: a weight may be used outside its module, in any loop", "[ranks][heavy]") {
  const Use use =
      GENERATE(Use::in_loss_function, Use::after_forward, Use::before_forward, Use::own_backward, Use::on_input);
  const bool is_of_all = GENERATE(false, true);
  const Recorded recorded = GENERATE(Recorded::nothing, Recorded::step, Recorded::passes);
  CAPTURE(use, is_of_all, recorded);
  const Tensor expected = train_with_penalty({}, 0, use, Recorded::nothing, is_of_all);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    test::expect_match(train_with_penalty(dist::Mesh(group), 3, use, recorded, is_of_all), expected, rounding);
  });
}

TEST_CASE("zero 3: the Trainer trains and scores a loss with an L2 term", "[ranks]") {
  const auto axes = GENERATE(dist::MeshOptions{2, 1, 1}, dist::MeshOptions{2, 1, 2});
  const train::Mode mode = GENERATE(train::Mode::eager, train::Mode::graph);
  const auto fit = [&](const dist::Mesh& mesh, int zero_stage, train::Mode how) {
    manual_seed(1);
    const auto net = make_net(mesh.all().device());
    dist::Parallel parallel = dist::parallelize(*net, mesh, {.zero_stage = zero_stage, .whole_tensor_size = 0});
    optim::SGD optimizer(net->parameters(), {.lr = 0.1});
    const auto loss = [&](const Tensor& y, const Batch& batch) {
      return class_loss(y, batch) + 0.05 * square(net->get_parameter("3.weight")).sum();
    };
    // The last batch leaves a rank with no sample.
    data::DataLoader loader(data::TensorDataset(samples(25)), {.batch_size = 4, .shard = shard_of(mesh)});
    train::Trainer trainer(parallel, optimizer, {.loss = loss},
                           {.epochs = 2, .precision = train::Precision::fp64, .eval_every = 5, .mode = how});
    const double scored = trainer.fit(loader, loader).evaluation.value().loss;
    return cat({weights_of(*net), from_vector(std::vector{scored})});
  };
  const Tensor expected = fit({}, 0, train::Mode::eager);
  test::on_ranks(ranks_of(axes), [&](dist::ProcessGroup& group) {
    test::expect_match(fit(dist::Mesh(group, axes), 3, mode), expected, rounding);
  });
}

TEST_CASE("zero 3: ranks that use different weights outside the model fail, and do not mix them") {
  const auto job = [](dist::ProcessGroup& group) {
    nn::Sequential net;
    for (int layer = 0; layer < 2; ++layer) net.append<nn::Linear>(4, 4);
    const dist::Parallel parallel =
        dist::parallelize(net, dist::Mesh(group), {.zero_stage = 3, .whole_tensor_size = 0});
    net.get_parameter(group.rank() == 0 ? "0.weight" : "1.weight").sum().item<double>();
  };
  REQUIRE_ERROR(test::on_ranks(2, job), "every rank must make the same calls");
}

TEST_CASE("tensor parallelism: an L2 term on a split weight has one rank's gradient", "[ranks]") {
  const auto gradient = [](const dist::Mesh& mesh) {
    manual_seed(1);
    const auto net = make_net(mesh.all().device());
    dist::Parallel parallel = dist::parallelize(*net, mesh, {.zero_stage = 3, .plan = plan(), .whole_tensor_size = 0});
    const auto loss = [&](const Tensor& y, const Batch& batch) {
      Tensor total = class_loss(y, batch);
      for (const Tensor& parameter : net->parameters()) total = total + 0.05 * square(parameter).sum();
      return total;
    };
    parallel.forward_backward(share_of(samples(7), mesh, mesh.all().device()), loss);
    std::vector<Tensor> all;
    for (const Tensor& parameter : net->parameters()) all.push_back(parallel.full_grad(parameter).cpu().flatten());
    return cat(all);
  };
  const Tensor expected = gradient({});
  test::on_ranks(4, [&](dist::ProcessGroup& group) {
    test::expect_match(gradient(dist::Mesh(group, {.data = 2, .tensor = 2})), expected, rounding);
  });
}

}  // namespace same_run_weights_test
