// Where a backward pass puts its leaves' gradients, and when.

#include "autograd/parameter/gradient_sink.h"

#include "autograd/engine/backward.h"
#include "autograd/engine/deferred_gradients.h"
#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/parameter/leaf.h"
#include "autograd/recompute.h"
#include "core/dispatch/launch.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

namespace gradient_sink_test {

using namespace tessera;
using detail::DeferredGradients;
using detail::run_backward;
using test::require_close;

namespace {

Tensor on_device(const Tensor& values) { return values.to(test::device(), DType::f32); }
Tensor random_leaf(const Shape& shape) { return on_device(randn(shape)).requires_grad_(); }

class LaunchCount final : public detail::LaunchObserver {
 public:
  void on_launch(const detail::Launch& work) override {
    ++count;
    proceed(work);
  }

  int count = 0;
};

/// An embedding that is also the head, a weight that is used twice and once more through a view, and convolutions.
std::vector<Tensor> gradients_of_two_batches(bool defers, bool recomputes) {
  manual_seed(1);
  const Tensor table = random_leaf({7, 4});
  const Tensor weight = random_leaf({4, 4});
  const Tensor bias = random_leaf({4});
  const Tensor kernel = random_leaf({1, 1, 2, 2});
  const Tensor kernel_bias = random_leaf({1});
  weight.register_hook([](const Tensor& grad) { return grad * grad; });
  const std::function<Tensor(const Tensor&)> body = [&](const Tensor& x) {
    const Tensor mixed = linear(tanh(linear(tanh(linear(x, weight, bias)), weight)), weight.transpose(0, 1));
    return conv_transpose2d(conv2d(mixed.view({1, 1, 3, 4}), kernel, kernel_bias), kernel).view({3, 4});
  };

  DeferredGradients deferred;
  for (int batch = 0; batch < 2; ++batch) {
    const Tensor x = embedding(randint(0, 7, {3}).to(test::device()), table);
    const Tensor loss = square(linear(recomputes ? recompute(body, x) : body(x), table)).mean();
    run_backward({loss}, {Tensor()}, {.deferred = defers ? &deferred : nullptr});
  }
  while (deferred.size() > 0) deferred.complete_oldest();
  return {table.grad(), weight.grad(), bias.grad(), kernel.grad(), kernel_bias.grad()};
}

}  // namespace

TEST_CASE("sink: a deferred weight gradient is computed, and its hooks run, only when it is completed", "[device]") {
  const Tensor source = on_device(tensor({1, 2})).view({1, 2}).requires_grad_();
  const Tensor weight = on_device(tensor({3, 4})).view({1, 2}).requires_grad_();
  const Tensor x = source.clone();
  std::vector<std::string> events;
  Tensor input_grad;
  x.register_hook([&](const Tensor& grad) {
    input_grad = grad.clone();
    queue_backward_callback([&] { events.emplace_back("callback"); });
    return Tensor();
  });
  weight.register_post_accumulate_grad_hook([&](const Tensor&) { events.emplace_back("weight"); });

  DeferredGradients deferred;
  run_backward({linear(x, weight)}, {on_device(full({1, 1}, 10))}, {.deferred = &deferred});
  require_close(input_grad, {30, 40});
  REQUIRE(!weight.grad().defined());
  REQUIRE(events.empty());

  const LaunchCount launches;
  deferred.complete_oldest();
  REQUIRE(launches.count == 1);  // The product, straight into the gradient.
  require_close(weight.grad(), {10, 20});
  require_close(source.grad(), {30, 40});
  REQUIRE(events == std::vector<std::string>{"weight", "callback"});
  REQUIRE(deferred.size() == 0);
}

TEST_CASE("sink: deferred gradients equal immediate ones, with tied weights and recomputation", "[device]") {
  const std::vector<Tensor> expected = gradients_of_two_batches(false, false);
  const std::vector<Tensor> actual = gradients_of_two_batches(true, GENERATE(false, true));
  for (size_t index = 0; index < expected.size(); ++index) REQUIRE(equal(actual[index], expected[index]));
}

TEST_CASE("sink: large gradients that cannot be deferred wait as one sum", "[device]") {
  const Tensor weight = random_leaf({64, 64});
  const Tensor hooked = random_leaf({64, 64});
  hooked.register_hook([](const Tensor& grad) { return grad * grad; });
  DeferredGradients deferred;
  for (const int factor : {1, 2, 3}) {
    const Tensor x = on_device(full({1, 64}, factor));
    const Tensor loss = (matmul(x, weight) + matmul(x, hooked)).sum() + weight.sum();
    run_backward({loss}, {Tensor()}, {.deferred = &deferred});
    REQUIRE(deferred.summed_bytes() == sizeof(float) * 64 * 64);
    if (factor == 2) deferred.complete_oldest();
  }
  while (deferred.size() > 0) deferred.complete_oldest();
  require_close(weight.grad(), on_device(full({64, 64}, 1 + 2 + 3 + 3)));
  require_close(hooked.grad(), on_device(full({64, 64}, 1 + 4 + 9)));
}

TEST_CASE("sink: a deferred gradient notices that its saved input was edited", "[device]") {
  const Tensor x = on_device(ones({1, 2}));
  const Tensor weight = random_leaf({1, 2});
  DeferredGradients deferred;
  run_backward({linear(x, weight).sum()}, {Tensor()}, {.deferred = &deferred});
  x.zero_();
  REQUIRE_ERROR(deferred.complete_oldest(), "linear", "edited in place");
}

TEST_CASE("sink: a pass can send gradients to other sinks, or drop them", "[device]") {
  const Tensor x = on_device(tensor({1, 2})).view({1, 2}).requires_grad_();
  const Tensor weight = on_device(tensor({3, 4})).view({1, 2}).requires_grad_();
  weight.register_post_accumulate_grad_hook([](const Tensor&) { FAIL("nothing was accumulated in the weight"); });
  detail::LocalSink elsewhere(detail::impl_of(weight));
  const auto sink_for = [&](const detail::TensorImpl& leaf) {
    return &leaf == &detail::impl_of(weight) ? &elsewhere : nullptr;
  };
  run_backward({linear(x, weight).sum() + weight.sum()}, {Tensor()}, {.sink_for = sink_for});
  require_close(detail::wrap(elsewhere.owned()), {2, 3});
  REQUIRE(!weight.grad().defined());
  REQUIRE(!x.grad().defined());
}

TEST_CASE("sink: a step that defers its weight gradients is replayed", "[device]") {
  const Tensor weight = random_leaf({1, 2});
  auto step = graph([&](const Tensor& x) {
    weight.set_grad({});
    DeferredGradients deferred;
    for (const int factor : {1, 2})
      run_backward({linear(x * factor, weight).sum()}, {Tensor()}, {.deferred = &deferred});
    while (deferred.size() > 0) deferred.complete_oldest();
  });
  for (int call = 1; call <= 6; ++call) {
    step(on_device(full({1, 2}, call)));
    require_close(weight.grad(), {3.0 * call, 3.0 * call});
  }
  REQUIRE(step.stats().replays >= 2);
}

TEST_CASE("sink: a gradient hook may convert its leaf") {
  const Tensor weight = ones({3}).requires_grad_();
  weight.register_hook([&](const Tensor& grad) {
    detail::retarget(detail::impl_of(weight), Device::cpu(), DType::f64, false);
    return grad;
  });
  int completions = 0;
  weight.register_post_accumulate_grad_hook([&](const Tensor&) { ++completions; });
  (weight * 2).sum().backward();
  REQUIRE(weight.grad().defined());
  CHECK(weight.grad().dtype() == DType::f64);
  CHECK(weight.grad().to_vector<double>() == std::vector<double>{2, 2, 2});
  CHECK(completions == 1);
}

}  // namespace gradient_sink_test
