#include <cmath>
#include <random>

#include "autograd/custom.h"
#include "autograd/gradcheck.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/memory.h"
#include "tests/support/tensors.h"

namespace engine_test {

using namespace tessera;
using test::require_close;

namespace {

Tensor leaf(std::initializer_list<double> values, DType dtype = DType::f32) {
  return tensor(values, {.dtype = dtype, .device = test::device(), .requires_grad = true});
}

/// x squared, with `slope` times x as its derivative.
Tensor claimed_square(const Tensor& x, double slope) {
  return custom_op(
      "claimed_square", {x},
      [&](FunctionContext& saved) {
        saved.save_for_backward({x});
        return x * x;
      },
      [slope](FunctionContext& saved, const Tensor& grad) {
        return std::vector{slope * saved.saved_tensors()[0] * grad};
      });
}

/// Takes views of a [4, 4] copy of x, edits them in place, and sums them all, whenever they were made.
Tensor random_edits(const Tensor& x, unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % static_cast<uint64_t>(limit)); };
  std::vector<Tensor> views{seed % 2 == 0 ? x.t().clone() : ones_like(x)};
  for (int turn = 0; turn < 10; ++turn) {
    const Tensor view = views[random() % views.size()];
    const int64_t dim = below(2);
    const int64_t kind = below(7);
    const Tensor other = x.narrow(0, 0, view.size(0)).narrow(1, 0, view.size(1));
    if (kind == 0) views.push_back(view.t());
    if (kind == 1) views.push_back(view.slice(dim, below(view.size(dim)), {}, 1 + below(2)));
    if (kind == 2) views.push_back(view.chunk(2, dim).back());
    if (kind == 3) view.mul_(other);
    if (kind == 4) view.add_(view.narrow(dim, 0, 1), 0.5);
    if (kind == 5) view.narrow(dim, 0, 1).copy_(sin(other).narrow(dim, 0, 1));
    if (kind == 6) view.narrow(dim, 0, 1).fill_(2);
  }
  Tensor total = x.sum();
  for (const Tensor& view : views) total = total + sin(view).sum();
  return total;
}

}  // namespace

TEST_CASE("a chain of 100,000 operations runs and is destroyed") {
  const Tensor x = ones({}, {.dtype = DType::f64, .requires_grad = true});
  const auto chain = [&](const std::function<Tensor(const Tensor&)>& link) {
    Tensor y = x;
    for (int count = 0; count < 100000; ++count) y = link(y);
    return y;
  };
  chain([&](const Tensor& y) { return y * x; }).backward();
  REQUIRE(x.grad().item<double>() == 100001);

  // These go without a backward pass, and the second is also held together by captured tensors.
  chain([](const Tensor& y) { return y.view({1}); });
  chain([](const Tensor& y) {
    return custom_op(
        "captures", {y}, [&](FunctionContext&) { return y + 1; },
        [y](FunctionContext&, const Tensor& grad) { return std::vector{grad * y}; });
  });
  x.set_grad({});
  REQUIRE(memory_stats(Device::cpu()).allocated_bytes == 512);
}

TEST_CASE("gradients accumulate over uses and passes, and share memory with nothing", "[device]") {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  const Tensor seed = tensor({1.0, 10.0}, a.options());
  (a + b).backward(seed);
  const Tensor doubled = a + a;
  (doubled * doubled + doubled).sum().backward();
  require_close(a.grad(), {1 + 8 + 2, 10 + 16 + 2});
  require_close(b.grad(), {1, 10});
  require_close(seed, {1, 10});

  a.set_grad({});
  REQUIRE_FALSE(a.grad().defined());
  a.backward(seed);
  require_close(a.grad(), {1, 10});
  REQUIRE_ERROR((a * 2).backward(), "not a scalar", "[2]");
  REQUIRE_ERROR((a * 2).backward(ones({3})), "[3]", "[2]");
  REQUIRE_ERROR(a.set_grad(ones({3})), "set_grad", "[3]");
}

TEST_CASE("no-grad and detach cut the history, and retain_grad keeps an inner gradient", "[device]") {
  const Tensor x = leaf({2, 3});
  {
    const NoGradGuard no_grad;
    REQUIRE_ERROR((x * x).sum().backward(), "no history");
    const GradModeGuard again(true);
    REQUIRE((x * x).requires_grad());
  }
  const Tensor inner = x * x.detach();
  const Tensor unretained = inner * 3;
  inner.retain_grad();
  unretained.sum().backward();
  require_close(x.grad(), {6, 9});
  require_close(inner.grad(), {3, 3});
  REQUIRE_FALSE(unretained.grad().defined());
  REQUIRE_ERROR(inner.requires_grad_(false), "not a leaf");
  REQUIRE_ERROR(arange(2).requires_grad_(), "i64");
}

TEST_CASE("a second backward is refused before it changes a gradient, unless the graph was retained", "[device]") {
  const Tensor x = leaf({1, 2});
  const Tensor shared = x * x;
  const Tensor loss = shared.sum();
  loss.backward({}, true);
  loss.backward();
  REQUIRE_ERROR(loss.backward(), "second backward", "retain_graph");
  REQUIRE_ERROR((shared + x).sum().backward(), "second backward", "mul");
  require_close(x.grad(), {4, 8});
}

TEST_CASE("backward frees saved tensors while the loss is still held", "[device]") {
  const Tensor x = ones({1024}, {.device = test::device(), .requires_grad = true});
  const Tensor loss = tanh(tanh(tanh(x))).sum();
  REQUIRE(memory_stats(test::device()).allocated_bytes == 4 * 4096 + 512);
  loss.backward();
  REQUIRE(memory_stats(test::device()).allocated_bytes == 2 * 4096 + 512);
}

TEST_CASE("an edit of a saved tensor is detected through any view or alias", "[device]") {
  const Tensor weight = ones({2, 2}, {.device = test::device(), .requires_grad = true});
  const std::vector<std::function<void(const Tensor&)>> edits{
      [](const Tensor& x) { x.add_(1); }, [](const Tensor& x) { x[1].zero_(); },
      [](const Tensor& x) { x.detach().t().mul_(2); }, [](const Tensor& x) { x.copy_(zeros({2, 2})); },
      [](const Tensor& x) { custom_launch("edit", {}, {x}, [](const KernelArguments&) {}); }};
  for (const auto& edit : edits) {
    const Tensor x = ones({2, 2}, {.device = test::device()});
    const Tensor loss = matmul(x.t(), weight).sum();
    edit(x);
    REQUIRE_ERROR(loss.backward(), "matmul", "edited in place", "[2, 2]");
  }
  REQUIRE_ERROR(weight.add_(1), "leaf", "NoGradGuard");
  REQUIRE_ERROR(weight[0].add_(1), "leaf");
}

TEST_CASE("random in-place edits through views have the right gradients", "[device]") {
  const Tensor x = rand({4, 4}, {.dtype = DType::f64, .device = test::device(), .requires_grad = true});
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    REQUIRE_NOTHROW(gradcheck([seed](const std::vector<Tensor>& in) { return random_edits(in[0], seed); }, {x}));
  }
}

TEST_CASE("tensor hooks run in order, once a pass, on the whole gradient", "[device]") {
  const Tensor x = leaf({1, 2});
  std::vector<std::string> events;
  const auto note = [&](const std::string& name, const Tensor& grad) {
    events.push_back(name + " " + std::to_string(grad[0].item<int>()));
  };
  const HookHandle doubling = x.register_hook([&](const Tensor& grad) {
    note("doubling", grad);
    return grad * 2;
  });
  x.register_hook([&](const Tensor& grad) {
    note("watching", grad);
    return Tensor();
  });
  x.register_post_accumulate_grad_hook([&](const Tensor& ready) {
    queue_backward_callback([&] { events.emplace_back("end"); });
    note("ready", ready.grad());
  });
  const auto pass = [&] {
    const Tensor inner = x * 3;
    inner.register_hook([&](const Tensor& grad) {
      note("inner", grad);
      return grad + 1;
    });
    events.clear();
    (inner + inner + x).sum().backward();
    return events;
  };

  REQUIRE(pass() == std::vector<std::string>{"inner 2", "doubling 10", "watching 20", "ready 20", "end"});
  doubling.remove();
  doubling.remove();
  REQUIRE(pass() == std::vector<std::string>{"inner 2", "watching 10", "ready 30", "end"});
  REQUIRE_ERROR(queue_backward_callback([] {}), "no backward pass");
  REQUIRE_ERROR(ones({1}).register_hook(nullptr), "does not require gradients");
  x.register_hook([](const Tensor& grad) { return grad.sum(); });
  REQUIRE_ERROR(x.sum().backward(), "hook", "[]", "[2]");
  REQUIRE(is_grad_enabled());
}

TEST_CASE("gradcheck passes a right gradient and names a wrong one", "[device]") {
  const Tensor x = leaf({0, 1.5}, DType::f64);
  const auto with_slope = [](double slope) {
    return [slope](const std::vector<Tensor>& in) { return claimed_square(dropout(in[0], 0.01), slope); };
  };
  gradcheck(with_slope(2), {x});
  REQUIRE_ERROR(gradcheck(with_slope(2.01), {x}), "gradcheck", "d output[1] / d input 0[1]");
  REQUIRE_ERROR(gradcheck(with_slope(std::nan("")), {x}), "nan");
  REQUIRE_ERROR(gradcheck([](const std::vector<Tensor>& in) { return in[0].detach() * 2; }, {x}), "0 by backward");
  REQUIRE_ERROR(gradcheck(with_slope(2), {leaf({1})}), "f32", "f64");
  REQUIRE_ERROR(gradcheck(with_slope(2), {x.detach()}), "requires gradients");
  REQUIRE_FALSE(x.grad().defined());
  require_close(x, {0, 1.5}, {.atol = 0});
}

TEST_CASE("a custom operation may have several outputs, and its gradients are checked", "[device]") {
  const Tensor x = leaf({1, 2});
  const Tensor constant = tensor({3.0, 4.0}, x.options());
  const std::vector<Tensor> out = custom_op(
      "sum_and_product", {x, constant},
      [&](FunctionContext& saved) {
        saved.save_for_backward({constant});
        return std::vector{x + constant, x * constant, x.argmax()};
      },
      [](FunctionContext& saved, const std::vector<Tensor>& grads) {
        REQUIRE((saved.needs_input_grad(0) && !saved.needs_input_grad(1) && !is_grad_enabled()));
        return std::vector{grads[0] + grads[1] * saved.saved_tensors()[0], Tensor()};
      });
  REQUIRE_FALSE(out[2].requires_grad());
  out[1].sum().backward();
  require_close(x.grad(), {3, 4});

  const auto returning = [&](const std::vector<Tensor>& grads) {
    return custom_op(
        "faulty", {x}, [&](FunctionContext&) { return x.sum(); },
        [grads](FunctionContext&, const Tensor&) { return grads; });
  };
  REQUIRE_ERROR(returning({}).backward(), "faulty", "0 gradients for 1 inputs");
  REQUIRE_ERROR(returning({ones({3})}).backward(), "faulty", "[3]", "[2]");
  const Tensor squared = claimed_square(x, 2).sum();
  x.detach().add_(1);
  REQUIRE_ERROR(squared.backward(), "claimed_square", "edited in place");
}

TEST_CASE("editing the result of a custom identity leaves its input alone", "[device]") {
  const Tensor x = leaf({1, 2});
  const Tensor reversed = custom_op(
      "reverse_gradient", {x}, [&](FunctionContext&) { return x.detach(); },
      [](FunctionContext&, const Tensor& grad) { return std::vector{-grad}; });
  reversed.mul_(3).sum().backward();
  require_close(x, {1, 2});
  require_close(x.grad(), {-3, -3});
}

TEST_CASE("a custom launch gets the tensors' addresses, and runs nothing on meta") {
  const auto negate = [](const Tensor& in, const Tensor& out) {
    custom_launch("negate", {in}, {out}, [count = in.numel()](const KernelArguments& arguments) {
      for (int64_t index = 0; index < count; ++index) {
        static_cast<float*>(arguments.outputs[0])[index] = -static_cast<const float*>(arguments.inputs[0])[index];
      }
    });
  };
  const Tensor x = arange(4.0).view({2, 2});
  negate(x[0], x[1]);
  require_close(x, {0, 1, 0, -1});
  const Tensor meta = empty({2}, {.device = Device::meta()});
  negate(meta, meta);
  REQUIRE_ERROR(negate(x.t(), x), "negate", "contiguous");
  REQUIRE_ERROR(negate(meta, x[0]), "negate", "meta", "cpu");
  REQUIRE_ERROR(negate(x, zeros({2, 2}, {.requires_grad = true})), "negate", "requires gradients");
}

}  // namespace engine_test
