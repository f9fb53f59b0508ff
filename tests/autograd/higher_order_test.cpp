// `grad` and `create_graph`. The runner in ops_runner.cpp checks each operation's second derivatives.

#include <cmath>

#include "autograd/custom.h"
#include "autograd/grad.h"
#include "autograd/gradcheck.h"
#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/recompute.h"
#include "core/memory.h"
#include "tests/support/graphs.h"
#include "tests/support/tensors.h"

namespace higher_order_test {

using namespace tessera;
using test::require_close;
using Tensors = std::vector<Tensor>;

namespace {

Tensor leaf(std::initializer_list<double> values) {
  return tensor(values, {.dtype = DType::f64, .device = test::device(), .requires_grad = true});
}

Tensor random_leaf(const Shape& shape, DType dtype = DType::f64) {
  return randn(shape, {.dtype = dtype, .device = test::device(), .requires_grad = true});
}

Tensor derivative(const Tensor& y, const Tensor& x) { return grad({y.sum()}, {x}, {.create_graph = true})[0]; }

/// exp(x). It saves `save(x, exp(x))`, and its backward function returns `slope(saved, grad)`.
Tensor custom_exp(const Tensor& x, Tensor (*save)(const Tensor&, const Tensor&),
                  Tensor (*slope)(const Tensor&, const Tensor&)) {
  return custom_op(
      "custom_exp", {x},
      [&](FunctionContext& context) {
        Tensor y = exp(x);
        context.save_for_backward({save(x, y)});
        return y;
      },
      [slope](FunctionContext& context, const Tensor& grad) {
        return Tensors{slope(context.saved_tensors()[0], grad)};
      });
}

Tensor the_input(const Tensor& x, const Tensor& /*y*/) { return x; }
Tensor the_output(const Tensor& /*x*/, const Tensor& y) { return y; }
Tensor times_saved(const Tensor& saved, const Tensor& grad) { return grad * saved; }

/// A scalar for each of the images, through a layer of each kind.
Tensor small_network(const Tensors& t) {
  const Tensor images = batch_norm(conv2d(t[0], t[1], {}, {.padding = 1}), {}, {}, {}, {}, true);
  const Tensor tokens = (max_pool2d(images, 2) + avg_pool2d(images, 2)).flatten(2);
  const Tensor normal = layer_norm(tokens, {tokens.size(2)});
  const Tensor mixed = scaled_dot_product_attention(normal, tokens, gelu(tokens), {.is_causal = true});
  const Tensor logits = linear(mixed.flatten(1), t[2]);
  return cross_entropy(logits, arange(logits.size(0), {.device = logits.device()}), {.reduction = Reduction::none});
}

Tensors small_network_inputs(DType dtype) {
  manual_seed(3);
  return {random_leaf({2, 1, 4, 4}, dtype), random_leaf({2, 1, 3, 3}, dtype), random_leaf({3, 8}, dtype)};
}

/// The gradients of a penalty on the gradient of the first input.
Tensor penalty_gradients(const Tensor& y, const Tensors& inputs) {
  Tensors gradients = grad({square(derivative(y, inputs[0])).sum()}, inputs);
  for (Tensor& gradient : gradients) gradient = gradient.flatten();
  return cat(gradients);
}

}  // namespace

TEST_CASE("grad: it weights several outputs, and changes no leaf", "[device]") {
  const Tensor x = leaf({1, 2});
  const Tensor w = leaf({3, 5});
  const Tensor hidden = x * w;
  hidden.retain_grad();
  const Tensor weights = tensor({1., 10.}, x.options());
  const Tensors found = grad({square(hidden), hidden.sum()}, {x, hidden, w, x}, {.grad_outputs = {weights, {}}});
  require_close(found[1], {7, 201});
  require_close(found[0], {21, 1005});
  require_close(found[2], {7, 402});
  require_close(found[3], {21, 1005});
  for (const Tensor& tensor : {x, w, hidden}) REQUIRE_FALSE(tensor.grad().defined());
  REQUIRE_FALSE(found[0].requires_grad());
  require_close(grad({x}, {x}, {.grad_outputs = {weights}})[0], {1, 10});
}

TEST_CASE("grad: each result can be edited by itself", "[device]") {
  const bool create_graph = GENERATE(false, true);
  const Tensor x = leaf({1, 2});
  const Tensor y = leaf({3, 4});
  const Tensor seed = leaf({1, 1});
  const Tensors found = grad({x + y}, {x, y, x}, {.grad_outputs = {seed}, .create_graph = create_graph});
  found[0].mul_(5);
  for (const Tensor& untouched : {found[1], found[2], seed}) require_close(untouched, {1, 1});
  require_close(grad({x.sum()}, {x})[0].mul_(2), {2, 2});
}

TEST_CASE("grad: it runs only what leads to the inputs, and frees only that", "[device]") {
  const Tensor x = random_leaf({3, 4});
  const Tensor weight = random_leaf({2, 4});
  const Tensor hidden = tanh(x);
  const Tensor side = exp(weight);
  const Tensor loss = linear(hidden, side).sum();
  const auto launched = test::operations_of([&] { grad({loss}, {hidden}); });
  const auto with_weight = test::operations_of([&] { grad({linear(hidden, side).sum()}, {hidden, side}); });
  REQUIRE(launched.count("Matmul") == 1);
  REQUIRE(with_weight.count("Matmul") == 3);
  REQUIRE_ERROR(grad({loss}, {hidden}), "second backward", "retain_graph");
  (hidden.sum() + side.sum()).backward();
  require_close(weight.grad(), exp(weight));
  // What lies before an input may have been freed.
  require_close(grad({square(side).sum()}, {side})[0], 2 * side);
}

TEST_CASE("grad: hooks see and replace gradients", "[device]") {
  const bool create_graph = GENERATE(false, true);
  const Tensor x = leaf({3});
  const Tensor y = square(x);
  y.register_hook([](const Tensor& grad) { return grad * 2; });
  x.register_hook([](const Tensor& grad) { return grad * 10; });
  x.register_post_accumulate_grad_hook([](const Tensor&) { FAIL("grad() accumulated"); });
  const Tensors found = grad({square(y)}, {x, y}, {.create_graph = create_graph});
  require_close(found[1], {36});
  require_close(found[0], {2160});
}

TEST_CASE("grad: bad arguments are named") {
  const Tensor x = leaf({1, 2});
  const Tensor unused = leaf({1, 2, 3});
  REQUIRE_ERROR(grad({x.sum()}, {x, unused}), "grad", "input 1", "[3]", "allow_unused");
  REQUIRE_FALSE(grad({x.sum()}, {x, unused}, {.allow_unused = true})[1].defined());
  const Tensors halves = (x * 2).chunk(2);
  REQUIRE_FALSE(grad({halves[0]}, {halves[1]}, {.allow_unused = true})[0].defined());
  REQUIRE_ERROR(grad({x.sum()}, {x.detach()}), "input 0", "requires_grad_");
  REQUIRE_ERROR(grad({x.sum()}, {Tensor()}), "grad", "undefined");
  REQUIRE_ERROR(grad({x.sum()}, {}), "0 inputs");
  REQUIRE_ERROR(grad({x * 2}, {x}), "grad", "[2]", "not a scalar");
  REQUIRE_ERROR(grad({x * 2}, {x}, {.grad_outputs = {x, x}}), "2 grad_outputs for 1 outputs");
  REQUIRE_ERROR(grad({x * 2}, {x}, {.grad_outputs = {unused}}), "[3]", "[2]");
  REQUIRE_ERROR(grad({grad({square(x).sum()}, {x})[0].sum()}, {x}), "no history", "create_graph");
}

TEST_CASE("higher order: five derivatives of x sin x, and those of powers at zero", "[device]") {
  const Tensor x = leaf({0.5, 0, -2});
  Tensor y = x * sin(x);
  for (int order = 0; order < 5; ++order) y = derivative(y, x);
  require_close(y, x * cos(x) + 5 * sin(x));

  y = pow(x, 3);
  for (const auto& expected : std::vector<std::vector<double>>{{0.75, 0, 12}, {3, 0, -12}, {6, 6, 6}, {0, 0, 0}}) {
    y = derivative(y, x);
    require_close(y, expected);
  }
  require_close(derivative(derivative(relu(x), x), x), {0, 0, 0});
}

TEST_CASE("higher order: third derivatives of a network match finite differences", "[device][heavy]") {
  const Tensors inputs = small_network_inputs(DType::f64);
  const auto second = [](const Tensors& t) {
    const Tensor penalty = square(derivative(small_network(t), t[0])).sum();
    Tensor sum = zeros({}, t[0].options());
    for (const Tensor& gradient : grad({penalty}, t, {.create_graph = true})) sum = sum + sin(gradient / 100).sum();
    return sum;
  };
  REQUIRE_NOTHROW(gradcheck(
      [&](const Tensors& t) {
        const GradModeGuard on(true);
        return second(t);
      },
      inputs));
}

TEST_CASE("higher order: dropout, views and edits through views", "[device][heavy]") {
  manual_seed(1);
  const auto dropped = [](const Tensors& t) { return tanh(drop_path(dropout(sin(t[0]), 0.4), 0.3)); };
  const auto attended = [](const Tensors& t) {
    return scaled_dot_product_attention(t[0], t[0], sin(t[0]), {.dropout_p = 0.3});
  };
  const auto edited = [](const Tensors& t) {
    const Tensor base = t[0].transpose(0, 2).clone();
    const Tensor earlier_view = base[1].unsqueeze(0).expand({2, 2, 3});
    base.narrow(2, 1, 2).mul_(cos(t[0][0].t().unsqueeze(2)));
    base.select(1, 0).copy_(exp(t[0].select(1, 1).t()));
    return square(base) * earlier_view;
  };
  for (const auto function : {+dropped, +attended, +edited})
    REQUIRE_NOTHROW(gradgradcheck(function, {random_leaf({3, 2, 2})}));
}

TEST_CASE("higher order: backward with create_graph gives the gradients a history", "[device]") {
  const Tensor x = leaf({2});
  const Tensor hidden = square(x);
  hidden.retain_grad();
  square(hidden).backward({}, {}, /*create_graph=*/true);
  const Tensor first = x.grad();
  require_close(derivative(hidden.grad(), x), {8});
  exp(x).backward({}, {}, /*create_graph=*/true);
  require_close(first, {32});
  require_close(derivative(first, x), {48});
  const Tensor both = x.grad();
  x.set_grad({});
  both.backward();
  require_close(x.grad(), {48 + std::exp(2.0)});
  REQUIRE_FALSE(x.grad().requires_grad());
}

TEST_CASE("higher order: a gradient that has been edited does not keep its old history", "[device]") {
  const Tensor x = leaf({2});
  const auto accumulate = [&] { pow(x, 3).backward({}, {}, /*create_graph=*/true); };
  accumulate();
  x.grad().div_(4);
  require_close(x.grad(), {3});
  REQUIRE_ERROR(derivative(x.grad(), x), "edited", "set_grad({})");
  x.grad().zero_();
  accumulate();
  require_close(x.grad(), {12});
  REQUIRE_ERROR(derivative(x.grad(), x), "edited", "set_grad({})");
  x.set_grad({});
  accumulate();
  require_close(derivative(x.grad(), x), {12});
  x.set_grad({});
}

TEST_CASE("higher order: an edit between the two passes is noticed", "[device]") {
  const Tensor x = leaf({2});
  const Tensor hidden = x * 3;
  const Tensor slope = derivative(sin(hidden), x);
  hidden.detach().add_(1);
  REQUIRE_ERROR(slope.backward(), "edited in place");
}

TEST_CASE("higher order: a custom operation's saved inputs, outputs and constants", "[device]") {
  const Tensor x = leaf({0.5, -1});
  const auto from_input = [](const Tensor& saved, const Tensor& grad) { return grad * exp(saved); };
  for (const Tensor& y : {custom_exp(x, the_input, from_input), custom_exp(x, the_output, times_saved)}) {
    require_close(derivative(derivative(derivative(y, x), x), x), exp(x));
  }

  const Tensor gain = tensor({2., 3.}, x.options());
  const Tensor masked = custom_op(
      "masked", {x},
      [&](FunctionContext& context) {
        context.save_for_backward({x > 0, gain});
        return relu(x) * gain;
      },
      [](FunctionContext& context, const Tensor& grad) {
        return Tensors{grad * context.saved_tensors()[0] * context.saved_tensors()[1]};
      });
  require_close(derivative(derivative(square(masked), x), x), {8, 0});
}

TEST_CASE("higher order: what cannot be differentiated again throws", "[device]") {
  const Tensor x = leaf({0.5, -1});
  const auto require_refusal = [&](const Tensor& y, const char* name, const char* reason) {
    const Tensor slope = derivative(y + square(x), x);
    require_close(slope, exp(x) + 2 * x);
    REQUIRE_ERROR(derivative(slope, x), name, "cannot be differentiated twice", reason);
    REQUIRE_ERROR(slope.sum().backward(), name, "cannot be differentiated twice");
  };
  const auto a_copy = [](const Tensor& /*x*/, const Tensor& y) { return y.clone(); };
  require_refusal(custom_exp(x, a_copy, times_saved), "custom_exp", "neither an input nor an output");
  const auto detached = [](const Tensor& saved, const Tensor& grad) { return (grad * saved).detach(); };
  require_refusal(custom_exp(x, the_output, detached), "custom_exp", "differentiable operations");
  const auto by_kernel = [](const Tensor& saved, const Tensor& grad) {
    const Tensor slope = exp(saved.detach());
    custom_launch("slope_kernel", {saved}, {slope}, [](const KernelArguments&) {});
    return grad * slope;
  };
  require_refusal(custom_exp(x, the_input, by_kernel), "slope_kernel", "custom_launch");
  REQUIRE_ERROR(gradgradcheck(
                    [](const Tensors& t) {
                      return custom_exp(t[0], the_output,
                                        [](const Tensor& saved, const Tensor& grad) { return grad * saved.detach(); });
                    },
                    {x}),
                "finite differences");
}

TEST_CASE("higher order: recomputation changes nothing, around the network or around grad", "[device]") {
  const Tensors inputs = small_network_inputs(DType::f64);
  const TensorFunction network = [](const Tensors& t) {
    return Tensors{small_network({dropout(t[0], 0.2), t[1], t[2]})};
  };
  const TensorFunction forces = [&](const Tensors& t) { return Tensors{tanh(derivative(network(t)[0], t[0]))}; };
  for (const TensorFunction& function : {network, forces}) {
    manual_seed(5);
    const Tensor expected = penalty_gradients(function(inputs)[0], inputs);
    manual_seed(5);
    require_close(penalty_gradients(recompute(function, inputs)[0], inputs), expected, {.rtol = 1e-12, .atol = 1e-12});
  }
}

TEST_CASE("higher order: a penalty under autocast is near that in f32", "[device]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const Tensors inputs = small_network_inputs(DType::f32);
  const Tensor expected = penalty_gradients(small_network(inputs), inputs);
  const AutocastGuard autocast(dtype);
  REQUIRE(test::relative_error(penalty_gradients(small_network(inputs), inputs), expected) < 0.1);
}

TEST_CASE("higher order: a penalty is replayed by a graph", "[device]") {
  const Tensors inputs = small_network_inputs(DType::f32);
  const auto function = [&](const Tensor& images) {
    for (const Tensor& input : inputs) input.set_grad({});
    const Tensor x = images.detach().requires_grad_();
    square(derivative(small_network({x, inputs[1], inputs[2]}), x)).mean().backward();
    return inputs[1].grad().clone();
  };
  auto step = graph(function);
  for (int call = 0; call < 5; ++call) {
    const Tensor images = randn(inputs[0].shape(), inputs[0].options());
    const Tensor graphed = step(images);
    REQUIRE_AS_EAGER(graphed, function(images), 1e-3);
  }
  REQUIRE(step.stats().replays >= 2);
  auto keeps_history = graph([&] { square(inputs[2]).sum().backward({}, {}, /*create_graph=*/true); });
  REQUIRE_ERROR(keeps_history(), "create_graph", "grad()");
}

TEST_CASE("higher order: the graphs are freed with their tensors", "[device]") {
  const Tensors inputs = small_network_inputs(DType::f64);
  const auto allocated = [] { return memory_stats(test::device()).allocated_bytes; };
  const auto run = [&] { derivative(derivative(small_network(inputs), inputs[0]), inputs[0]); };
  run();
  const auto before = allocated();
  run();
  small_network(inputs).sum().backward({}, {}, /*create_graph=*/true);
  for (const Tensor& input : inputs) input.set_grad({});
  REQUIRE(allocated() == before);
}

}  // namespace higher_order_test
