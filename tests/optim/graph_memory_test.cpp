// What keeps a graph's memory below eager mode's on a CPU: early updates, freed gradients and lent arguments.

#include <map>
#include <new>

#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/dispatch/backend.h"
#include "core/dispatch/launch.h"
#include "core/memory.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "tests/support/graphs.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/step.h"

namespace graph_memory_test {

using namespace tessera;

namespace {

constexpr int64_t width = 256;
constexpr int64_t depth = 4;
constexpr int64_t weight_bytes = width * width * sizeof(float);

struct Stack : nn::Sequential {
  Stack() {
    manual_seed(3);
    for (int64_t layer = 0; layer < depth; ++layer) {
      append<nn::Linear>(width, width);
      append<nn::ReLU>();
    }
  }

  Tensor weights() const {
    std::vector<Tensor> all;
    for (const Tensor& parameter : parameters()) all.push_back(parameter.detach().flatten());
    return cat(all);
  }
};

data::Batch random_batch(int64_t size) { return {.tensors = {randn({size, width}), randint(0, width, {size})}}; }

struct Training {
  explicit Training(const train::TrainerOptions& options) : step(alone, optimizer, train::classification(), options) {}

  Stack model;
  dist::Parallel alone = detail::on_one_rank(model);
  optim::SGD optimizer{model.parameters(), {.lr = 0.05, .momentum = 0.9}};
  detail::TrainStep step;
};

bool multiplies_bf16_in_onednn() {
  const auto facts = detail::cpu_backend().describe();
  return std::map(facts.begin(), facts.end()).at("CPU bf16").ends_with("through oneDNN");
}

/// Runs out of memory at the launch after the first one with the given name.
class Shortage final : public detail::LaunchObserver {
 public:
  explicit Shortage(std::string after, bool is_of_heap = false) : after_(std::move(after)), is_of_heap_(is_of_heap) {}

  void on_launch(const detail::Launch& work) override {
    if (is_due_ && is_of_heap_) throw std::bad_alloc();
    if (is_due_) throw OutOfMemoryError("no room for scratch memory");
    is_due_ = work.op.name() == after_;
    proceed(work);
  }

 private:
  std::string after_;
  bool is_of_heap_;
  bool is_due_ = false;
};

}  // namespace

TEST_CASE("graph: updates during backward give eager mode's weights") {
  const bool uses_adam = GENERATE(false, true);
  const auto precision = GENERATE(std::optional<DType>(), std::optional(DType::bf16));
  const int64_t micro_batches = GENERATE(1, 2);
  const bool clips = GENERATE(false, true);
  CAPTURE(uses_adam, precision.has_value(), micro_batches, clips);
  const auto train = [&](bool graphs) {
    Stack model;
    // The first layer's weight is used twice, so its update must wait for both gradients.
    const Tensor tied = model.parameters().front();
    std::unique_ptr<optim::Optimizer> optimizer;
    if (uses_adam) {
      optimizer = std::make_unique<optim::AdamW>(model.parameters(), optim::AdamOptions{.lr = 0.01});
    } else {
      optimizer = std::make_unique<optim::SGD>(model.parameters(), optim::SGDOptions{.lr = 0.5, .momentum = 0.9});
    }
    const auto function = [&](const Tensor& x) {
      for (const Tensor& part : x.chunk(micro_batches)) {
        const AutocastGuard autocast(precision);
        sin(linear(model(part), tied)).mean().backward();
      }
      optimizer->step({.clip_norm = clips ? std::optional(0.1) : std::nullopt});
      optimizer->zero_grad();
    };
    auto step = graph(function);
    const auto call = [&] { graphs ? step(randn({4, width})) : function(randn({4, width})); };
    for (int count = 0; count < 5; ++count) call();
    const auto operations = test::operations_of(call);
    const size_t updates = operations.count(uses_adam ? "AdamUpdate" : "SgdUpdate") + operations.count("MatmulUpdate");
    if (graphs && !clips && !precision) CHECK(operations.count("MatmulUpdate") >= depth - 1);
    // The tied weight's gradient comes last, so it may share the biases' launch.
    CHECK((graphs && !clips ? updates >= depth : updates == 1));
    return model.weights();
  };
  test::require_close(train(true), train(false), {.atol = 0});
}

TEST_CASE("graph: a step that frees its gradients needs no more memory than in eager mode") {
  const auto precision = GENERATE(train::Precision::fp32, train::Precision::bf16);
  const int64_t batch_size = GENERATE(8, 512);
  CAPTURE(precision, batch_size);
  const data::Batch batch = random_batch(batch_size);
  const auto peak_and_state = [&](train::Mode mode, bool keeps) {
    reset_peak_memory_stats(Device::cpu());
    Training training({.precision = precision, .mode = mode, .keep_gradients = keeps});
    for (int count = 0; count < 6; ++count) training.step(batch);
    CHECK((training.step.graph_stats().replays > 0) == (mode == train::Mode::graph));
    CHECK(training.model.parameters().front().grad().defined() == keeps);
    return std::pair(memory_stats(Device::cpu()).peak_allocated_bytes, training.step.state_bytes());
  };
  const auto [eager_peak, eager_state] = peak_and_state(train::Mode::eager, true);
  const auto [graph_peak, graph_state] = peak_and_state(train::Mode::graph, false);
  // A graph keeps 16-bit copies of the first weight and the biases, which eager mode frees before backward. The
  // gradient that an update's epilogue does not store outweighs them, but oneDNN's products have no such epilogue.
  const bool is_in_onednn = precision == train::Precision::bf16 && multiplies_bf16_in_onednn();
  const int64_t copies = is_in_onednn ? weight_bytes / 2 + depth * width * int64_t{sizeof(float)} : 0;
  // A graph returns copies of the step's four scalar results, each in a block of 512 bytes.
  CHECK(graph_peak <= eager_peak + copies + int64_t{4} * 512);
  CHECK(graph_state == eager_state);
  CHECK(eager_state == 3 * depth * (weight_bytes + width * int64_t{sizeof(float)}));
  CHECK(peak_and_state(train::Mode::graph, true).first > eager_peak);
}

TEST_CASE("graph: a language model's step needs less memory than in eager mode, with attention's scratch") {
  const auto peak_and_weight = [](bool graphs) {
    manual_seed(5);
    const Tensor x = randn({1, 2, 128, 16});
    const Tensor labels = randint(0, 2048, {256});
    const Tensor mixer = (randn({16, 16}) / 4).requires_grad_();
    const Tensor head = randn({2048, 16}).requires_grad_();
    optim::SGD optimizer({mixer, head}, {.lr = 0.1});
    const auto function = [&] {
      const Tensor mixed = linear(x, mixer);
      linear_cross_entropy(scaled_dot_product_attention(mixed, mixed, mixed).reshape({256, 16}), head, labels)
          .backward();
      optimizer.step();
      optimizer.zero_grad();
    };
    auto step = graph(function);
    const int64_t before = memory_stats(Device::cpu()).allocated_bytes;
    for (int call = 0; call < 6; ++call) {
      if (call == 5) reset_peak_memory_stats(Device::cpu());
      graphs ? step() : function();
    }
    CHECK((step.stats().replays > 0) == graphs);
    return std::pair(memory_stats(Device::cpu()).peak_allocated_bytes - before, mixer.detach());
  };
  const auto [eager_peak, eager_weight] = peak_and_weight(false);
  const auto [graph_peak, graph_weight] = peak_and_weight(true);
  CHECK(graph_peak < eager_peak);
  test::require_close(graph_weight, eager_weight, {.atol = 0});
}

TEST_CASE("graph: a product that reads a weight does not update it meanwhile") {
  const bool is_transposed = GENERATE(false, true);
  const Tensor start = randn({300, 300}) / 16;
  const Tensor x = randn({300, 300});
  const auto train = [&](bool graphs) {
    const Tensor weight = start.clone().requires_grad_();
    optim::SGD optimizer({weight}, {.lr = 0.01});
    const auto function = [&](const Tensor& input) {
      (linear(is_transposed ? weight.t() : weight, weight) * input).sum().backward();
      optimizer.step();
      optimizer.zero_grad();
    };
    auto step = graph(function);
    for (int count = 0; count < 6; ++count) graphs ? step(x) : function(x);
    CHECK((step.stats().replays > 0) == graphs);
    return weight.detach();
  };
  test::require_close(train(true), train(false), {.atol = 0});
}

TEST_CASE("graph: a gradient that the step frees is taken over, as in eager mode, and not copied") {
  const auto peak = [](bool graphs) {
    const Tensor weight = ones({width, width}).requires_grad_();
    const auto function = [&] {
      (weight.sum() * 2).backward();
      Tensor total = weight.grad().sum();
      weight.set_grad({});
      // The product's gradient is an array of its own, which the weight takes over.
      (weight * 3).sum().backward();
      total = total + weight.grad().sum();
      weight.set_grad({});
      return total;
    };
    auto step = graph(function);
    for (int call = 0; call < 6; ++call) {
      if (call == 1) reset_peak_memory_stats(Device::cpu());
      CHECK((graphs ? step() : function()).item<double>() == 5 * width * width);
    }
    CHECK((step.stats().replays > 0) == graphs);
    return memory_stats(Device::cpu()).peak_allocated_bytes;
  };
  CHECK(peak(true) < peak(false) + weight_bytes / 8);
}

TEST_CASE("graph: calls that free a gradient may alternate with calls that keep it") {
  const int alternations = GENERATE(1, 2, 3, 6);
  const int first_calls = GENERATE(0, 5);
  CAPTURE(alternations, first_calls);
  const Tensor weight = ones({8}).requires_grad_();
  auto step = graph(
      [&](const Tensor& x, bool frees) {
        (weight * x).sum().backward();
        Tensor total = frees ? weight.grad().sum() : x.sum();
        if (frees) weight.set_grad({});
        return total;
      },
      {.check_every = 2});
  double value = 0;
  const auto call = [&](bool frees) {
    ++value;
    REQUIRE(step(full({8}, value), frees).item<double>() == 8 * value);
    if (!frees) REQUIRE(weight.grad().sum().item<double>() == 8 * value);
    weight.set_grad({});
  };
  for (int count = 0; count < first_calls; ++count) call(true);
  for (int count = 0; count < 2 * alternations; ++count) call(count % 2 == 0);
  for (const bool frees : {true, false, true}) {
    const int64_t replays = step.stats().replays;
    for (int count = 0; count < 14; ++count) call(frees);
    CHECK(step.stats().replays > replays);
  }
}

TEST_CASE("graph: a replay that fails leaves the weights alone, or says that it was updating them") {
  Training training({.mode = train::Mode::graph});
  const data::Batch batch = random_batch(4);
  for (int count = 0; count < 5; ++count) training.step(batch);
  REQUIRE(training.step.graph_stats().replays > 0);
  const Tensor before = training.model.weights();

  SECTION("a bad label") {
    CHECK_THROWS_AS(training.step({.tensors = {batch[0], full_like(batch[1], width)}}), Error);
    CHECK_FALSE(training.step.is_updating());
  }
  SECTION("no memory before the first update") {
    const Shortage shortage("CrossEntropy");
    CHECK_THROWS_AS(training.step(batch), OutOfMemoryError);
    CHECK_FALSE(training.step.is_updating());
  }
  SECTION("no memory after it") {
    const Shortage shortage(GENERATE("MatmulUpdate", "SgdUpdate"), GENERATE(false, true));
    CHECK_THROWS_AS(training.step(batch), OutOfMemoryError);
    CHECK(training.step.is_updating());
  }
  CHECK(equal(training.model.weights(), before) == !training.step.is_updating());
}

TEST_CASE("graph: a dense argument on a CPU is used where it is") {
  auto step = graph([](const Tensor& x) { return x.mul_(2).sum(); });
  const Tensor rows = ones({6, 1 << 16});
  const Tensor weight = ones({1}).requires_grad_();
  const Tensor saves_rows = (rows * weight).sum();
  const int64_t before = memory_stats(Device::cpu()).allocated_bytes;
  for (int64_t row = 0; row < 6; ++row) CHECK(step(rows[row]).item<double>() == 2 << 16);
  CHECK(step.stats().replays >= 3);
  CHECK(memory_stats(Device::cpu()).allocated_bytes - before < 1 << 16);
  CHECK(equal(rows, full_like(rows, 2)));
  CHECK_THROWS_AS(saves_rows.backward(), Error);
}

}  // namespace graph_memory_test
