#include "autograd/ops/linear_loss.h"

#include "autograd/engine/backward.h"
#include "autograd/engine/deferred_gradients.h"
#include "autograd/grad.h"
#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/profiler.h"
#include "autograd/recompute.h"
#include "core/memory.h"
#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

namespace linear_loss_test {

using namespace tessera;
using test::relative_error;
using test::require_close;

namespace {

LinearCrossEntropyOptions options_of(const test::Numbers& n, const Tensor& bias = {}, const Tensor& weight = {}) {
  return {.linear_bias = bias,
          .weight = weight,
          .reduction = static_cast<Reduction>(n[0]),
          .ignore_index = bias.defined() ? 2 : -100,
          .label_smoothing = n.divided(1, 10),
          .batch_chunk_size = n[2]};
}

/// The loss is wide, but the logits behind it were rounded to the input's dtype, and it is compared at that precision.
Tensor narrowed_loss(const Tensor& input, const Tensor& head, const Tensor& target,
                     const LinearCrossEntropyOptions& options = {}) {
  const Tensor loss = linear_cross_entropy(input, head, target, options);
  REQUIRE(loss.dtype() == detail::compute_type(input.dtype()));
  return loss.to(input.dtype());
}

const test::OperationTable operations = {
    OP("classes", narrowed_loss(a, b, c, options_of(n))),
    OP("bias", narrowed_loss(a, b, c, options_of(n, d))),
    OP("class weights", narrowed_loss(a, b, c, options_of(n, {}, d))),
    OP("probabilities", narrowed_loss(a, b, c, options_of(n))),
    OP("sequences", narrowed_loss(a, b, c, {.reduction = Reduction::none, .batch_chunk_size = 4})),
    OP("defaults", narrowed_loss(a, b, c)),
};

struct Problem {
  Problem(int64_t rows, int64_t width, int64_t classes, Device device, DType dtype = DType::f32)
      : input(randn({rows, width}, {.device = device}).to(dtype).requires_grad_()),
        head((randn({classes, width}, {.device = device}) / 8).to(dtype).requires_grad_()),
        labels(randint(0, classes, {rows}, {.device = device})) {}

  Tensor input;
  Tensor head;
  Tensor labels;
};

/// The gradients of the input and the head, from the whole logits in f64.
std::pair<Tensor, Tensor> exact_gradients(const Problem& problem) {
  const Tensor input = problem.input.detach().cpu().to(DType::f64).requires_grad_();
  const Tensor head = problem.head.detach().cpu().to(DType::f64).requires_grad_();
  cross_entropy(linear(input, head), problem.labels.cpu()).backward();
  return {input.grad(), head.grad()};
}

/// The memory of a step beyond what was there before it, as a share of the f32 logits.
double peak_share(const Problem& problem, const std::function<void()>& step) {
  const Device device = problem.input.device();
  const int64_t before = memory_stats(device).allocated_bytes;
  reset_peak_memory_stats(device);
  step();
  return static_cast<double>(memory_stats(device).peak_allocated_bytes - before) /
         static_cast<double>(problem.labels.numel() * problem.head.size(0) * 4);
}

}  // namespace

TEST_CASE("linear_cross_entropy matches PyTorch", "[device]") { test::check_operations("ops_linear_loss", operations); }

TEST_CASE("linear_cross_entropy takes three products, two for a frozen head, and four to save memory") {
  const auto products = [](int64_t rows, bool is_frozen, bool differentiates = true) {
    const Problem problem(rows, 32, 50, Device::cpu());
    problem.head.requires_grad_(!is_frozen);
    const GradModeGuard mode(differentiates);
    Profiler profiler;
    const Tensor loss = linear_cross_entropy(problem.input, problem.head, problem.labels, {.batch_chunk_size = 5});
    if (differentiates) loss.backward();
    profiler.stop();
    double flops = 0;
    for (const ProfileRow& row : profiler.by_operation()) flops += row.flops;
    return flops / static_cast<double>(2 * rows * 32 * 50);
  };
  REQUIRE(products(64, false) == 3);
  REQUIRE(products(64, true) == 2);
  REQUIRE(products(8, true) == 2);
  REQUIRE(products(64, false, false) == 1);
  REQUIRE(products(8, false) == 4);
}

TEST_CASE("linear_cross_entropy cuts the tokens into nearly equal chunks") {
  // 32 MiB hold 170 rows of these logits, so there are four chunks, of 128 rows each.
  const Problem problem(512, 4, 49'152, Device::meta());
  const GradModeGuard mode(false);
  const double share = peak_share(problem, [&] { linear_cross_entropy(problem.input, problem.head, problem.labels); });
  REQUIRE(share >= 0.25);
  REQUIRE(share < 0.26);
}

TEST_CASE("linear_cross_entropy needs under a quarter of the logits' memory for 150,000 words") {
  const auto [width, autocast] = GENERATE(table<int64_t, DType>(
      {{576, DType::f32}, {896, DType::f32}, {1024, DType::f32}, {4096, DType::f32}, {896, DType::bf16}}));
  CAPTURE(width, autocast);
  const Problem problem(8192, width, 150'000, Device::meta());
  const auto step = [&, dtype = autocast] {
    const AutocastGuard mixed(dtype);
    linear_cross_entropy(problem.input, problem.head, problem.labels).backward();
  };
  step();  // The gradients now exist, so the loss's own copy of them counts in full.
  const double share = peak_share(problem, step);
  auto replayed = graph(step);
  const double graph_share = peak_share(problem, [&] {
    while (replayed.stats().replays == 0) replayed();
  });
  CAPTURE(share, graph_share);
  REQUIRE(share < 0.25);
  REQUIRE(graph_share < 0.25);
}

TEST_CASE("linear_cross_entropy keeps its memory and values in a graph") {
  manual_seed(1);
  const Problem problem(512, 4, 150'000, Device::cpu());
  const auto step = [&](const Tensor& labels) {
    const Tensor loss = linear_cross_entropy(problem.input, problem.head, labels);
    return std::pair(loss, grad({loss}, {problem.input, problem.head})[1]);
  };
  std::pair<Tensor, Tensor> first;
  const double eager = peak_share(problem, [&] { first = step(problem.labels); });

  auto replayed = graph(step);
  std::pair<Tensor, Tensor> last;
  const double recorded = peak_share(problem, [&] {
    while (replayed.stats().replays == 0) last = replayed(problem.labels);
  });
  CAPTURE(eager, recorded);
  REQUIRE(eager < 0.25);
  REQUIRE(recorded < 0.25);
  REQUIRE(equal(last.first, first.first));
  REQUIRE(equal(last.second, first.second));
}

TEST_CASE("linear_cross_entropy keeps small f16 gradients at any loss scale", "[device]") {
  manual_seed(2);
  const bool has_f16_weights = GENERATE(false, true);
  const Reduction reduction = GENERATE(Reduction::mean, Reduction::none);
  const double scale = GENERATE(1.0 / 1024, 65536.0);
  CAPTURE(has_f16_weights, reduction, scale);
  // A confident model: the other classes' probabilities, near 2e-7, have two bits as f16.
  Problem problem(16, 4, 64, test::device());
  problem.input = ones({16, 4}, {.device = test::device()}).requires_grad_();
  problem.labels = zeros_like(problem.labels);
  problem.labels[0].fill_(1);
  problem.head = round(problem.head.detach() * 32) / 32;
  problem.head[0].fill_(3.875);
  problem.head = problem.head.to(has_f16_weights ? DType::f16 : DType::f32).requires_grad_();
  const auto [input_grad, head_grad] = exact_gradients(problem);

  const AutocastGuard mixed(DType::f16);
  const Tensor loss = linear_cross_entropy(problem.input, problem.head, problem.labels,
                                           {.reduction = reduction, .batch_chunk_size = 6});
  (loss.mean() * scale).backward();
  REQUIRE(problem.head.grad().dtype() == DType::f32);
  require_close(problem.head.grad() / scale, head_grad, {.rtol = 2e-3});
  REQUIRE(relative_error(problem.input.grad() / scale, input_grad) < 2e-3);
}

TEST_CASE("linear_cross_entropy gives a tied weight its gradient in every kind of pass", "[device]") {
  const std::string how = GENERATE("plain", "twice", "recomputed", "deferred", "hooked");
  const int64_t rows = GENERATE(3, 12);  // Too few to hold the weight's gradient, and enough.
  CAPTURE(how, rows);
  manual_seed(3);
  const Problem problem(rows, 8, 7, test::device(), DType::f64);
  const Tensor& table = problem.head;
  const Tensor tokens = randint(0, 7, {rows}, {.device = test::device()});
  cross_entropy(linear(tanh(embedding(tokens, table)), table), problem.labels, {.label_smoothing = 0.1}).backward();
  const Tensor once = table.grad().clone();

  const std::function<Tensor(const Tensor&)> head = [&](const Tensor& x) {
    return linear_cross_entropy(tanh(x), table, problem.labels, {.label_smoothing = 0.1, .batch_chunk_size = 2});
  };
  if (how == "hooked") table.register_hook([](const Tensor& grad) { return grad * 2; });
  const Tensor x = embedding(tokens, table);
  const Tensor loss = how == "recomputed" ? recompute(head, x) : head(x);
  if (how == "twice") loss.backward({}, true);
  detail::DeferredGradients deferred;
  detail::run_backward({loss}, {Tensor()}, {.deferred = how == "deferred" ? &deferred : nullptr});
  if (how == "deferred") {
    REQUIRE(equal(table.grad(), once));
    deferred.complete_oldest();
  }
  require_close(table.grad(), once * (how == "twice" || how == "hooked" ? 3 : 2), {.rtol = 1e-10, .atol = 1e-12});
}

TEST_CASE("linear_cross_entropy refuses bad arguments") {
  const Tensor x = ones({2, 3});
  const Tensor head = ones({4, 3});
  const Tensor labels = arange(2);
  REQUIRE_ERROR(linear_cross_entropy(x, ones({4, 2, 3}), labels), "linear_cross_entropy", "[4, 2, 3]", "[C, D]");
  REQUIRE_ERROR(linear_cross_entropy(x, head, arange(3)), "linear_cross_entropy", "[3]", "shape [2]");
  REQUIRE_ERROR(linear_cross_entropy(x, head, ones({2})), "linear_cross_entropy", "[2, 4]", "integers");
  REQUIRE_ERROR(linear_cross_entropy(x, head, labels, {.weight = ones({3})}), "weight [3]", "[4]");
  REQUIRE_ERROR(linear_cross_entropy(x, head, labels, {.batch_chunk_size = 0}), "batch_chunk_size is 0");
  REQUIRE_ERROR(linear_cross_entropy(x, head, labels + 3), "label", "4");
}

}  // namespace linear_loss_test
