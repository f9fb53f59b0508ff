// Ignored labels and class weights, against the whole batch in plain code on one rank.

#include <cmath>
#include <numbers>

#include "autograd/graph.h"
#include "core/errors/fail.h"
#include "distributed/vocabulary_loss.h"
#include "tests/distributed/same_run_support.h"
#include "tools/trainer/evaluate.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/trainer.h"

namespace same_run_labels_test {

using namespace tessera;
using namespace tessera::test::same_run;
using data::Batch;

namespace {

constexpr int64_t ignored = -100;

/// Seven sequences of three tokens. The first two have no label that counts, and the others from one to three.
std::vector<Tensor> padded_sequences() {
  const Tensor labels = from_vector(std::vector<int64_t>{-100, -100, -100, -100, -100, -100, 0, 1,    2, 3,   -100,
                                                         1,    -100, 2,    -100, 1,    1,    0, -100, 3, -100});
  return {samples(21)[0].reshape({7, 3, 3}), labels.reshape({7, 3})};
}

Tensor token_loss(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {}) {
  return cross_entropy(logits.flatten(0, 1), labels.flatten(), options);
}

std::vector<std::pair<std::string, dist::LossFunction>> losses_that_users_write(Device device) {
  const Tensor weight = tensor({0.0, 1.0, 2.5, 0.5}).to(device);
  return {
      {"flattened", [](const Tensor& y, const Batch& b) { return token_loss(y, b[1]); }},
      {"classes first", [](const Tensor& y, const Batch& b) { return cross_entropy(y.transpose(1, 2), b[1]); }},
      {"class weights",
       [weight](const Tensor& y, const Batch& b) {
         return token_loss(y, b[1], {.label_smoothing = 0.1, .weight = weight});
       }},
      {"shifted", [](const Tensor& y, const Batch& b) { return token_loss(y.slice(1, 0, -1), b[1].slice(1, 1)); }},
      {"two terms and a penalty",
       [](const Tensor& y, const Batch& b) {
         Tensor loss = cross_entropy(y.select(1, 0), b[1].select(1, 0));
         loss += 0.3 * token_loss(y, b[1].to(DType::i32));
         return loss / 4 + square(y).mean();
       }},
  };
}

void expect_whole_batch(const dist::Mesh& mesh, int zero_stage, std::optional<int64_t> micro_batch_size,
                        const std::vector<Tensor>& tensors, const std::string& name, const dist::LossFunction& loss) {
  const Device device = mesh.all().device();
  manual_seed(1);
  const auto reference = make_net(device);
  const Batch whole = Batch{.tensors = tensors}.to(device);
  const Tensor expected = loss((*reference)(whole[0]), whole);
  expected.backward();

  manual_seed(1);
  const auto net = make_net(device);
  dist::Parallel parallel =
      dist::parallelize(*net, mesh, {.zero_stage = zero_stage, .plan = plan(), .whole_tensor_size = 0});
  const Batch share = share_of(tensors, mesh, device);
  const dist::PassOptions options{.micro_batch_size = micro_batch_size};
  test::expect_match(parallel.evaluate(share, {loss}, options)[0], expected, rounding, name + ": evaluation");
  test::expect_match(parallel.forward_backward(share, loss, options), expected, rounding, name + ": the loss");
  for (const auto& [path, parameter] : reference->named_parameters()) {
    test::expect_match(parallel.full_grad(net->get_parameter(path)), parameter.grad(), rounding,
                       detail::text("{}: {}", name, path));
  }
}

}  // namespace

TEST_CASE("labels: classification() in micro-batches of one has the whole batch's loss and gradient", "[device]") {
  const train::Mode mode = GENERATE(train::Mode::eager, train::Mode::graph);
  nn::Linear model(1, 2, {.bias = false});
  model.load_state_dict({{"weight", zeros({2, 1})}});
  model.to(test::device());
  optim::SGD optimizer(model.parameters(), {.lr = 0});
  data::DataLoader loader(data::TensorDataset({ones({2, 1}), from_vector(std::vector<int64_t>{0, ignored})}),
                          {.batch_size = 2, .shuffle = true});
  train::Trainer trainer(model, optimizer, train::classification(), {.steps = 8, .micro_batch_size = 1, .mode = mode});
  const train::FitResult result = trainer.fit(loader, loader);
  CHECK(std::abs(result.loss - std::numbers::ln2) < 1e-6);
  CHECK(std::abs(result.evaluation.value().loss - std::numbers::ln2) < 1e-6);
  test::require_close(model.weight.grad().flatten(), {-0.5, 0.5});
}

TEST_CASE("labels: a user's cross-entropy has the whole batch's loss and gradient on any layout", "[ranks][heavy]") {
  const auto [axes, zero_stage, micro_batch_size] = GENERATE(table<dist::MeshOptions, int, std::optional<int64_t>>(
      {{{1, 1, 1}, 0, 1}, {{1, 1, 1}, 0, 3}, {{4, 1, 1}, 3, {}}, {{2, 1, 2}, 1, {}}, {{2, 2, 1}, 2, 1}}));
  test::on_ranks(ranks_of(axes), [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, axes);
    for (const auto& [name, loss] : losses_that_users_write(group.device())) {
      expect_whole_batch(mesh, zero_stage, micro_batch_size, padded_sequences(), name, loss);
    }
  });
}

TEST_CASE("labels: a rank may have no sample, and labels may be computed where a rank runs one part", "[ranks]") {
  test::on_ranks(3, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto masked = [](const Tensor& y, const Batch& b) { return token_loss(y, where(b[1] == 1, ignored, b[1])); };
    expect_whole_batch(mesh, 0, {}, padded_sequences(), "computed", masked);
    const std::vector<Tensor> two = Batch{.tensors = padded_sequences()}.narrow(2, 2).tensors;
    expect_whole_batch(mesh, 3, {}, two, "two samples", masked);
  });
}

TEST_CASE("labels: the model may compute the loss itself", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto net = make_net(group.device());
    const Batch whole = Batch{.tensors = padded_sequences()}.to(group.device());
    const Tensor expected = token_loss((*net)(whole[0]), whole[1]);
    expected.backward();
    const Tensor gradient = net->parameters()[0].grad().clone();

    dist::Parallel parallel = dist::parallelize(*net, mesh);
    const dist::PassOptions options{.micro_batch_size = 2,
                                    .forward = [&](const Batch& b) { return token_loss((*net)(b[0]), b[1]); }};
    const auto as_given = [](const Tensor& loss, const Batch&) { return loss.mean(); };
    const Batch share = share_of(padded_sequences(), mesh, group.device());
    test::expect_match(parallel.evaluate(share, {as_given}, options)[0], expected, rounding);
    test::expect_match(parallel.forward_backward(share, as_given, options), expected, rounding);
    test::expect_match(parallel.full_grad(net->parameters()[0]), gradient, rounding);
  });
}

TEST_CASE("labels: the vocabulary-parallel loss is weighted by its labels too", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .tensor = 2});
    const std::vector<Tensor> whole = padded_sequences();
    const auto make = [&] {
      manual_seed(1);
      auto head = std::make_shared<nn::Sequential>();
      head->append<nn::Linear>(3, 4);
      head->to(DType::f64);
      return head;
    };
    const auto reference = make();
    const Tensor expected = token_loss((*reference)(whole[0]), whole[1]);
    expected.backward();
    const auto net = make();
    dist::Parallel parallel =
        dist::parallelize(*net, mesh, {.plan = {{"0", dist::vocabulary({.gather_output = false})}}});
    const auto loss = [&](const Tensor& y, const Batch& b) {
      return dist::vocabulary_cross_entropy(y, b[1], 4, mesh.tensor());
    };
    const Batch share = share_of(whole, mesh, group.device());
    test::expect_match(parallel.forward_backward(share, loss, {.micro_batch_size = 2}).cpu(), expected, rounding);
    test::expect_match(parallel.full_grad(net->parameters()[0]).cpu(), reference->parameters()[0].grad(), rounding);
  });
}

TEST_CASE("labels: a mean of each sample's own mean stays a mean over samples", "[ranks]") {
  const int64_t micro_batch_size = GENERATE(1, 2, 3);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const auto by_sequence = [](const Tensor& y, const Batch& b) {
      Tensor total = y.sum() * 0;
      for (int64_t sample = 0; sample < b.size(); ++sample) total = total + cross_entropy(y[sample], b[1][sample]);
      return total / b.size();
    };
    const std::vector<Tensor> labelled = Batch{.tensors = padded_sequences()}.narrow(2, 5).tensors;
    expect_whole_batch(dist::Mesh(group), 0, micro_batch_size, labelled, "by sequence", by_sequence);
  });
}

TEST_CASE("labels: those that cannot be counted ahead must be even, or be given by loss_terms", "[device]") {
  const bool graphs = GENERATE(false, true);
  const auto net = make_net(test::device());
  dist::Parallel parallel = detail::on_one_rank(*net);
  dist::PassOptions options{.micro_batch_size = 1};
  const auto computed = [](const Tensor& y, const Batch& b) {
    return cross_entropy(y, where(b[1] < 0, ignored, b[1]));
  };
  const auto function = [&](const Batch& batch) { return parallel.forward_backward(batch, computed, options); };
  auto step = graph(function);
  const auto loss_for = [&](int64_t second_label) {
    const Tensor labels = from_vector(std::vector<int64_t>{1, second_label});
    const Batch batch = Batch{.tensors = {samples(2)[0], labels}, .global_size = 2}.to(test::device());
    const auto loss = (graphs ? step(batch) : function(batch)).item<double>();
    CHECK(std::abs(loss - computed((*net)(batch[0]), batch).item<double>()) < rounding);
  };
  for (int call = 0; call < 6; ++call) loss_for(2);
  REQUIRE_ERROR(loss_for(-1), "cannot be counted ahead", "loss_terms");
  options.loss_terms = [](const Batch& b) { return (b[1] >= 0).sum(); };
  step.reset();
  loss_for(-1);
}

TEST_CASE("labels: a global batch with none that counts has one rank's NaN loss and zero gradient", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto net = make_net(group.device());
    dist::Parallel parallel = dist::parallelize(*net, mesh);
    const Batch share = share_of({samples(4)[0], full({4}, ignored)}, mesh, group.device());
    RANK_REQUIRE(std::isnan(parallel.forward_backward(share, class_loss, {.micro_batch_size = 1}).item<double>()));
    for (const Tensor& parameter : net->parameters()) {
      RANK_REQUIRE(equal(parallel.full_grad(parameter), zeros_like(parameter)));
    }
  });
}

TEST_CASE("labels: evaluation's loss and accuracy leave out ignored ones, at any batch size", "[ranks]") {
  const auto [axes, batch_size] =
      GENERATE(table<dist::MeshOptions, int64_t>({{{1, 1, 1}, 2}, {{2, 1, 1}, 4}, {{2, 1, 2}, 5}}));
  test::on_ranks(ranks_of(axes), [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, axes);
    manual_seed(1);
    const auto net = make_net(Device::cpu());
    const Tensor inputs = samples(9)[0];
    const Tensor logits = (*net)(inputs).detach();
    // Of the five labels that count, three are the model's guess.
    const Tensor labels = logits.argmax(1);
    labels.narrow(0, 0, 3).fill_(ignored);
    labels[6].fill_(ignored);
    labels.narrow(0, 7, 2).copy_(logits.narrow(0, 7, 2).argmin(1));

    dist::Parallel parallel = dist::parallelize(*net, mesh);
    data::DataLoader loader(data::TensorDataset({inputs, labels}), {.batch_size = batch_size, .shard = shard_of(mesh)});
    const train::Evaluation scores =
        train::evaluate(parallel, loader, train::classification(), {.precision = train::Precision::fp64});
    RANK_REQUIRE(std::abs(scores.loss - cross_entropy(logits, labels).item<double>()) < rounding);
    RANK_REQUIRE(std::abs(scores.metrics.at("top1") - 0.6) < rounding);
    RANK_REQUIRE(std::abs(scores.metrics.at("top5") - 1) < rounding);
  });
}

TEST_CASE("labels: a replayed step weights each batch by its own labels", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.data = 2, .pipeline = 2});
    const auto net = make_net(group.device());
    manual_seed(1);
    const auto reference = make_net(Device::cpu());
    net->load_state_dict(reference->state_dict());
    dist::Parallel parallel = dist::parallelize(*net, mesh);
    optim::SGD optimizer(net->parameters(), {.lr = 0.1});
    optim::SGD reference_optimizer(reference->parameters(), {.lr = 0.1});
    auto step = graph([&](const Batch& batch) {
      optimizer.zero_grad();
      Tensor loss = parallel.forward_backward(batch, class_loss);
      optimizer.step();
      return loss;
    });
    for (int64_t number = 0; number < 8; ++number) {
      const std::vector<Tensor> whole = samples(8);
      whole[1].narrow(0, 0, number).fill_(ignored);
      reference_optimizer.zero_grad();
      const Tensor expected = cross_entropy((*reference)(whole[0]), whole[1]);
      expected.backward();
      reference_optimizer.step();
      test::expect_match(step(share_of(whole, mesh, group.device())).cpu(), expected, rounding);
    }
    RANK_REQUIRE(step.stats().replays >= 4);
    test::expect_match(weights_of(*net), weights_of(*reference), rounding);
  });
}

TEST_CASE("labels: a loss that undoes the mean with a count read on the host is not weighted again", "[ranks]") {
  const auto micro_batch_size = GENERATE(std::optional<int64_t>(), std::optional<int64_t>(1));
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const std::vector<Tensor> labelled = Batch{.tensors = padded_sequences()}.narrow(3, 4).tensors;
    const auto per_sequence = [](const Tensor& y, const Batch& b) {
      return token_loss(y, b[1]) * ((b[1] != ignored).sum().item<double>() / static_cast<double>(b.size()));
    };
    expect_whole_batch(mesh, 0, micro_batch_size, labelled, "per sequence", per_sequence);
    const auto watched = [](const Tensor& y, const Batch& b) {
      const Tensor loss = token_loss(y, b[1]);
      RANK_REQUIRE(loss.item<double>() > 0);
      return 0.5 * loss;
    };
    expect_whole_batch(mesh, 0, micro_batch_size, labelled, "watched", watched);
  });
}

TEST_CASE("labels: a plain loop that weights its uneven share by hand has the whole batch's gradient", "[ranks]") {
  test::on_ranks(3, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto net = make_net(group.device());
    const Batch whole = Batch{.tensors = padded_sequences()}.to(group.device());
    token_loss((*net)(whole[0]), whole[1]).backward();
    const Tensor expected = net->parameters()[0].grad().clone();

    const dist::Parallel parallel = dist::parallelize(*net, mesh);
    const Batch batch = share_of(padded_sequences(), mesh, group.device());
    const Tensor labels = (batch[1] != ignored).sum();
    mesh.data().all_reduce(labels);
    (token_loss((*net)(batch[0]), batch[1], {.reduction = Reduction::sum}) * mesh.data().size() / labels).backward();
    test::expect_match(parallel.full_grad(net->parameters()[0]), expected, rounding);
  });
}

}  // namespace same_run_labels_test
