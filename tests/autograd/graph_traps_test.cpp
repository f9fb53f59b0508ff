// What goes wrong with recorded steps in other frameworks. Each case either works as in eager mode, or throws.

#include "autograd/custom.h"
#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/memory.h"
#include "core/stream.h"
#include "data/batch.h"
#include "tests/support/graphs.h"

namespace graph_traps_test {

using namespace tessera;
using test::require_close;

namespace {

/// Enough for any step to be replayed, and on a GPU captured, or else refused.
constexpr int calls = 7;

Tensor values(const std::vector<double>& numbers) { return from_vector(numbers).to(test::device()); }

template <class Step, class... Arguments>
void call_often(Step& step, const Arguments&... arguments) {
  for (int call = 0; call < calls; ++call) step(arguments...);
}

}  // namespace

TEST_CASE("graph: each call has the effect of one call, and replays run no C++", "[device]") {
  const Tensor total = values({0, 0});
  int runs = 0;
  auto step = graph([&](const Tensor& x) {
    ++runs;
    total.add_(x * 2);
    return total + 1;
  });
  for (int call = 1; call <= calls; ++call) {
    require_close(step(values({1, 1.0 * call})), {2.0 * call + 1, call * (call + 1.0) + 1});
  }
  CHECK(runs == 2);
  CHECK(step.stats().recordings == 2);
  CHECK(step.stats().replays == calls - 2);
}

TEST_CASE("graph: results are the caller's, and no later replay overwrites them", "[device]") {
  const Tensor weight = values({3});
  auto step = graph([&](const Tensor& x) { return std::tuple(x * weight, std::vector{x, weight, Tensor()}); });
  std::vector<std::tuple<Tensor, std::vector<Tensor>>> kept;
  for (int call = 0; call < calls; ++call) {
    kept.push_back(step(values({1.0 * call})));
    weight.add_(1);
  }
  for (int call = 0; call < calls; ++call) {
    const auto& [product, others] = kept[call];
    require_close(product, {call * (3.0 + call)});
    require_close(others.at(0), {1.0 * call});
    require_close(others.at(1), {3.0 + call});
    CHECK_FALSE(others.at(2).defined());
  }
}

TEST_CASE("graph: a C++ value that changes is refused, not frozen", "[device]") {
  const Tensor x = values({1, 2, 3, 4, 5, 6, 7, 8});
  int count = 0;

  SECTION("a number") {
    auto step = graph([&](const Tensor& in) { return in * (0.5 * ++count); });
    REQUIRE_ERROR(call_often(step, x), "mul used the number 2.5 where it had used 2", "as a tensor");
  }
  SECTION("an operation's option") {
    auto step = graph([&](const Tensor& in) { return layer_norm(in, {8}, {}, {}, 1.0 / ++count); });
    REQUIRE_ERROR(call_often(step, x), "LayerNorm used the number 0.2");
  }
  SECTION("a branch") {
    auto step = graph([&](const Tensor& in) { return ++count % 2 == 0 ? exp(in) : sin(in); });
    REQUIRE_ERROR(call_often(step, x), "it came to sin where it had come to exp");
  }
  SECTION("an index") {
    auto step = graph([&] { return x[count++] * 2; });
    REQUIRE_ERROR(call_often(step), "another part of a tensor");
  }
  SECTION("host data") {
    auto step = graph([&](const Tensor& in) { return in + values({1.0 * ++count}); });
    REQUIRE_ERROR(call_often(step, x), "other values from the host");
  }
  SECTION("a captured tensor") {
    const std::vector<Tensor> batches{x + 1, x + 2, x + 3};
    auto step = graph([&] { return batches[count++ % 3] * 2; });
    REQUIRE_ERROR(call_often(step), "another [8] tensor", "pass it as an argument");
  }
  SECTION("a sample position") {
    auto step = graph([&](const Tensor& in) {
      const SamplePositionGuard position({.step = count++});
      return dropout(in, 0.5);
    });
    REQUIRE_ERROR(call_often(step, x), "another position", "SamplePositionGuard");
  }
}

TEST_CASE("graph: a value that changes late is caught by the next check, and reset takes it up", "[device]") {
  double factor = 2;
  auto step = graph([&](const Tensor& x) { return x * factor; }, {.check_every = 4});
  const Tensor x = values({1});
  for (int call = 0; call < 20; ++call) require_close(step(x), {2});
  CHECK(step.stats().recordings == 5);

  factor = 3;
  REQUIRE_ERROR(call_often(step, x), "up to 4 times", "the number 3 where it had used 2", "reset()");
  call_often(step, x);
  factor = 4;
  step.reset();
  for (int call = 0; call < calls; ++call) require_close(step(x), {4});
}

TEST_CASE("graph: a counter in the function is found out, although replays do not advance it", "[device]") {
  const Tensor total = values({0});
  int count = 0;
  auto step = graph([&](const Tensor& x) {
    total.add_(x);
    if (++count % 7 == 0) total.zero_();
  });
  const auto run = [&] {
    for (int call = 0; call < 300; ++call) step(values({1}));
  };
  REQUIRE_ERROR(run(), "no longer does what was replayed");
}

TEST_CASE("graph: checks go on when no one recording lasts long", "[device]") {
  auto step = graph([](const Tensor& x, int64_t /*epoch*/) { return x + 1; }, {.check_every = 20});
  for (int call = 0; call < 100; ++call) step(values({1}), call / 5);
  CHECK(step.stats().recordings == 2 * 20 + 3);
}

TEST_CASE("graph: a new epoch keeps the recording, unless the step reads the epoch", "[device]") {
  const auto run = [](const std::function<double(int64_t epoch)>& factor, int steps_per_epoch) {
    auto step = graph([&](const data::Batch& batch) { return batch[0] * factor(batch.epoch); }, {.check_every = 0});
    std::vector<int64_t> bytes;
    for (int epoch = 0; epoch < 18; ++epoch) {
      for (int call = 0; call < steps_per_epoch; ++call) {
        require_close(step({.tensors = {values({1.0 + call})}, .epoch = epoch}), {(1 + call) * factor(epoch)});
      }
      bytes.push_back(memory_stats(test::device()).allocated_bytes);
    }
    CHECK(bytes.back() == bytes.front());
    return step.stats().recordings;
  };
  // The function runs once in each new epoch, and once more if it has then done something else.
  CHECK(run([](int64_t) { return 2; }, 4) == 2 + 17);
  CHECK(run([](int64_t epoch) { return epoch < 11 ? 2 : 3; }, 4) == 2 + 17 + 1);
  CHECK(run([](int64_t epoch) { return 2 + epoch; }, 4) == 2 * 18);
  CHECK(run([](int64_t epoch) { return 2 + epoch; }, 1) == 18);
}

TEST_CASE("graph: a custom kernel may capture the epoch") {
  auto step = graph([](const data::Batch& batch) {
    const Tensor y = empty_like(batch[0]);
    custom_launch("epoch", {batch[0]}, {y},
                  [epoch = static_cast<double>(batch.epoch)](const KernelArguments& arguments) {
                    *static_cast<double*>(arguments.outputs[0]) = epoch;
                  });
    return y;
  });
  for (int call = 0; call < 12; ++call) {
    const int epoch = call / 4;
    require_close(step({.tensors = {from_vector(std::vector{0.0})}, .epoch = epoch}), {1.0 * epoch});
  }
}

TEST_CASE("graph: a strided or broadcast argument behaves as it does eagerly", "[device]") {
  const auto function = [](const Tensor& x) {
    const Tensor doubled = x.contiguous().mul_(2);
    return doubled + x.sum();
  };
  auto step = graph(function);
  const Tensor whole = randn({40, 50, 6}, {.device = test::device()});
  const Tensor before = whole.clone();
  for (int call = 0; call < calls; ++call) {
    for (const Tensor& x :
         {whole.slice(1, call, call + 37), whole.select(2, 1), whole.slice(1, 0, 1).expand({40, 3, 6})}) {
      REQUIRE_AS_EAGER(step(x), function(x), 1e-4);
    }
  }
  CHECK(step.stats().replays > 10);
  require_close(whole, before, {.atol = 0});
}

TEST_CASE("graph: two gradients of one step are two tensors, and a tensor may come to need one", "[device]") {
  const Tensor weight = values({1}).requires_grad_();
  const Tensor late = values({5});
  auto step = graph([&](const Tensor& x) {
    const auto gradient_of = [&](const Tensor& loss) {
      weight.set_grad({});
      loss.sum().backward();
      return weight.grad();
    };
    const Tensor first = gradient_of(weight * x * late);
    return first - gradient_of(weight * x);
  });
  for (int call = 0; call < calls; ++call) require_close(step(values({1.0 * call})), {4.0 * call});
  CHECK(step.stats().replays > 0);
  late.requires_grad_();
  step(values({3}));
  require_close(late.grad(), {3});
}

TEST_CASE("graph: constants and arguments that are not tensors may steer the step", "[device]") {
  auto step = graph([](const Tensor& x, bool doubles, const std::optional<Tensor>& shift) {
    const Tensor y = x + values({10, 20});
    return (doubles ? y * 2 : y) + shift.value_or(zeros_like(x));
  });
  for (int call = 0; call < calls; ++call) {
    const Tensor x = values({1.0 * call, 0});
    require_close(step(x, true, {}), {2.0 * call + 20, 40});
    require_close(step(x, false, {}), {call + 10.0, 20});
    require_close(step(x, false, x), {2.0 * call + 10, 20});
  }
  CHECK(step.stats().recordings == 3 * 2 + 1);
}

TEST_CASE("graph: another shape, dtype, layout or mode records again", "[device]") {
  const Tensor weight = randn({4, 4}, {.device = test::device()});
  const auto function = [&](const Tensor& x) { return relu(matmul(x.to(DType::f32), weight)).sum(0); };
  auto step = graph(function);
  for (int call = 0; call < calls; ++call) {
    const Tensor x = randn({6, 4}, {.device = test::device()});
    for (const Tensor& given :
         {x, x.slice(0, 1, 4), x.to(DType::f64), x.slice(0, 0, 4).transpose(0, 1), x.slice(0, 0, 0)}) {
      REQUIRE_AS_EAGER(step(given), function(given), 1e-5);
    }
    const AutocastGuard autocast(DType::bf16);
    REQUIRE_AS_EAGER(step(x), function(x), 2e-2);
  }
  CHECK(step.stats().recordings == 6 * 2 + 2);
}

TEST_CASE("graph: past max_recordings shapes, results stay right and memory stays bounded", "[device]") {
  auto step = graph([](const Tensor& x) { return (x + 1).sum(); }, {.max_recordings = 3});
  int64_t held = 0;
  for (int size = 100; size > 0; --size) {
    for (int call = 0; call < 3; ++call) require_close(step(ones({size}, {.device = test::device()})), {2.0 * size});
    if (size == 90) held = memory_stats(test::device()).allocated_bytes;
  }
  CHECK(memory_stats(test::device()).allocated_bytes <= held);
  REQUIRE_ERROR(graph([] {}, {.max_recordings = 0}), "max_recordings is 0");
}

TEST_CASE("graph: replays draw what eager calls draw", "[device]") {
  const auto function = [](const Tensor& x) {
    return dropout(x, 0.5) + randn(x.shape(), {.device = x.device()}) + drop_path(x, 0.5);
  };
  const Tensor x = ones({6, 9}, {.device = test::device()});
  const bool is_positioned = GENERATE(false, true);
  const auto draws_of = [&](auto& step) {
    manual_seed(3);
    std::vector<Tensor> drawn;
    for (int call = 0; call < calls; ++call) {
      if (call == calls - 1) manual_seed(4);
      std::optional<SamplePositionGuard> position;
      if (is_positioned) position.emplace(SamplePosition{.step = call / 2, .first_sample = int64_t{6} * (call % 2)});
      drawn.push_back(step(x));
      drawn.push_back(step(x));
      drawn.push_back(dropout(x, 0.5) + rand({1}, {.device = x.device()}));
    }
    return stack(drawn);
  };
  auto step = graph(function);
  const Tensor drawn = draws_of(step);
  REQUIRE_AS_EAGER(drawn, draws_of(function), 1e-6);
  CHECK(step.stats().replays >= 9);
  CHECK_FALSE(equal(drawn[-2], drawn[-3]));
}

TEST_CASE("graph: aliased arguments work, unless one of them is edited", "[device]") {
  auto sum = graph([](const Tensor& a, const Tensor& b) { return a + 2 * b; });
  const Tensor x = values({1, 2});
  call_often(sum, x, x);
  require_close(sum(x, x), {3, 6});
  require_close(sum(x, values({10, 20})), {21, 42});

  const Tensor captured = values({0, 0});
  auto edit = graph([&](const Tensor& a, const Tensor& b) {
    a.add_(1);
    captured.add_(1);
    return a + b;
  });
  const Tensor y = values({0, 0});
  call_often(edit, x, y);
  require_close(x, {1.0 + calls, 2.0 + calls});
  REQUIRE_ERROR(edit(x, x), "argument 0 shares its memory");
  call_often(edit, x, y);
  REQUIRE_ERROR(edit(x, captured), "argument 1 shares its memory");
}

TEST_CASE("graph: weights are cast afresh in each replay, and replays count as edits", "[device]") {
  const Tensor weight = ones({1, 1}, {.device = test::device()}).requires_grad_();
  auto step = graph([&](const Tensor& x) {
    const AutocastGuard autocast(DType::bf16);
    Tensor y = linear(x, weight);
    weight.detach().add_(1);
    return y;
  });
  const Tensor x = ones({1, 1}, {.device = test::device()});
  for (int call = 0; call < calls; ++call) {
    require_close(step(x), {1.0 + 3 * call});
    weight.detach().add_(2);
  }
  const Tensor stale = square(weight).sum();
  step(x);
  REQUIRE_ERROR(stale.backward(), "edited");
}

TEST_CASE("graph: a captured tensor that is replaced is used in its new place", "[device]") {
  Tensor weight = values({1});
  auto step = graph([&](const Tensor& x) { return x * weight; });
  for (int round = 2; round < 9; ++round) {
    weight = values({1.0 * round});
    for (int call = 0; call < 4; ++call) require_close(step(values({10})), {10.0 * round});
  }
  CHECK(step.stats().replays >= 12);
}

TEST_CASE("graph: a tensor that is kept beyond the step is refused", "[device]") {
  Tensor total = values({0});
  std::vector<Tensor> history;
  auto rebinds = graph([&](const Tensor& x) { total = total + x; });
  auto appends = graph([&](const Tensor& x) { history.push_back(exp(x)); });
  REQUIRE_ERROR(call_often(rebinds, values({1})), "a tensor from add is kept beyond the step", "copy_");
  REQUIRE_ERROR(call_often(appends, values({1})), "a tensor from exp is kept beyond the step");
  require_close(total, {5});
}

TEST_CASE("graph: what only the host can do throws at once, and leaves the graph usable", "[device]") {
  const Tensor x = values({1, 2});
  Generator own(1);
  double borrowed = 0;
  std::function<void()> trap;
  auto step = graph([&](const Tensor& in) {
    trap();
    return in * 2;
  });
  const auto require_refused = [&](std::function<void()> action, const std::string& name) {
    trap = std::move(action);
    REQUIRE_ERROR(step(x), name, "cannot be part of a graph");
  };
  require_refused([&] { x.sum().item<double>(); }, "return the tensor");
  require_refused([&] { x.to_vector<double>(); }, "read");
  require_refused([&] { allclose(x, x); }, "read");
  require_refused([&] { x.data_ptr(); }, "data_ptr");
  require_refused([&] { from_blob(&borrowed, {1}, {.dtype = DType::f64}); }, "from_blob");
  require_refused([&] { synchronize(x.device()); }, "synchronize");
  require_refused([&] { manual_seed(1); }, "manual_seed");
  require_refused([&] { randn({1}, {}, own); }, "Generator");
  require_refused([&] { Stream::current(x.device()).wait(Stream(x.device())); }, "Stream::wait");
  require_refused(
      [&] {
        const StreamGuard side{Stream(x.device())};
        exp(x);
      },
      "another stream");
  if (x.device().is_cuda()) require_refused([&] { x.cpu(); }, "copy to the host");
  REQUIRE_ERROR(step(x.clone().requires_grad_()), "argument 0 requires gradients");

  trap = [] {};
  call_often(step, x);
  require_close(step(x), {2, 4});
  CHECK(step.stats().replays > 0);
}

TEST_CASE("graph: a bad index is reported from a replay", "[device]") {
  auto step = graph([](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); });
  const Tensor logits = zeros({1, 4}, {.device = test::device()});
  const auto label = [](int64_t value) { return full({1}, value, {.device = test::device()}); };
  call_often(step, logits, label(3));
  REQUIRE_ERROR(step(logits, label(4)).item<double>(), "label 4 is out of range");
  require_close(step(logits, label(0)), {std::log(4.0)});
}

TEST_CASE("graph: gradients are there after a replay, and accumulate until they are cleared", "[device]") {
  const Tensor weight = values({1, 2}).requires_grad_();
  auto step = graph([&](const Tensor& x) { (weight * x).sum().backward(); });
  for (int round = 0; round < calls; ++round) {
    weight.set_grad({});
    for (int part = 1; part <= 3; ++part) {
      step(values({1, 1.0 * round}));
      require_close(weight.grad(), {1.0 * part, 1.0 * part * round});
    }
  }
  CHECK(step.stats().replays >= 14);

  const HookHandle hook = weight.register_hook([](const Tensor& grad) { return grad * 0; });
  step(values({1, 1}));
  require_close(weight.grad(), {3, 3.0 * (calls - 1)});
  hook.remove();
  weight.requires_grad_(false);
  REQUIRE_ERROR(step(values({1, 1})), "has no history");
}

TEST_CASE("graph: a graph inside another is part of its step, and a custom kernel is run again") {
  const auto runs = std::make_shared<int>(0);
  auto inner = graph([runs](const Tensor& x) {
    const Tensor y = empty_like(x);
    custom_launch("increment", {x}, {y}, [runs](const KernelArguments& arguments) {
      *static_cast<double*>(arguments.outputs[0]) = *static_cast<const double*>(arguments.inputs[0]) + 1;
      ++*runs;
    });
    return y;
  });
  auto outer = graph([&](const Tensor& x) { return inner(inner(x) * 2); });
  for (int call = 0; call < calls; ++call) require_close(outer(from_vector(std::vector{1.0 * call})), {2.0 * call + 3});
  CHECK(*runs == 2 * calls);
  CHECK(outer.stats().replays == calls - 2);
}

TEST_CASE("graph: looking for anomalies runs the function, so that it can name the operation", "[device]") {
  auto step = graph([](const Tensor& x) { return log(x) + 1; });
  call_often(step, values({1}));
  const DetectAnomalyGuard anomalies;
  require_close(step(values({1})), {1});
  REQUIRE_ERROR(step(values({-1})), "log");
}

}  // namespace graph_traps_test
