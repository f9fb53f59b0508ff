// Replays of rewritten steps against eager calls, and that the rewrites do take place.

#include <random>

#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/recompute.h"
#include "core/dispatch/backend.h"
#include "tests/support/graphs.h"

namespace graph_rewrite_test {

using namespace tessera;
using Names = std::multiset<std::string>;

namespace {

Tensor noise(const Shape& shape, DType dtype = DType::f32) {
  return randn(shape, {.device = test::device()}).to(dtype);
}

/// The operations in a replay of `function` and its backward, once they have been seen to give its eager results.
Names replayed(const std::vector<Tensor>& leaves, const std::function<Tensor()>& function, GraphOptions options = {}) {
  for (const Tensor& leaf : leaves) leaf.requires_grad_();
  const Tensor seed = noise(function().shape(), function().dtype());
  const auto with_gradients = [&] {
    for (const Tensor& leaf : leaves) leaf.set_grad({});
    std::vector<Tensor> results{function()};
    if (results[0].requires_grad()) results[0].backward(seed);
    for (const Tensor& leaf : leaves) results.push_back(leaf.grad());
    return results;
  };
  auto step = graph(with_gradients, options);
  for (int call = 0; call < 5; ++call) step();
  for (const Tensor& leaf : leaves) leaf.detach().mul_(1.25);
  const std::vector<Tensor> actual = step();
  Names names = test::operations_of(step);
  const std::vector<Tensor> expected = with_gradients();
  for (size_t index = 0; index < expected.size(); ++index) {
    INFO("result " << index);
    REQUIRE_AS_EAGER(actual[index], expected[index], element_size(seed.dtype()) == 2 ? 3e-2 : 1e-4);
  }
  REQUIRE(step.stats().replays >= 4);
  return names;
}

/// Random programs of elementwise operations, views, edits in place, reductions and layers, over a few shapes.
class Expression {
 public:
  /// With `indexes`, about half of the operations index, scatter or rearrange.
  Expression(uint64_t seed, bool indexes) : dice_(seed), indexes_(indexes) {}

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& state) {
    pool_ = inputs;
    pool_.insert(pool_.end(), state.begin(), state.end());
    for (int count = 10 + below(30); count > 0; --count) pool_.push_back(next());
    state[0].copy_(tanh(any()));
    std::vector<Tensor> results{pool_.back(), any(), any()};
    pool_.clear();
    return results;
  }

  static constexpr int64_t side = 6;
  inline static const Shape shape{2, side, side, side};

 private:
  int below(size_t count) { return static_cast<int>(dice_() % count); }

  /// Mostly a recent value, which makes chains.
  Tensor any() { return below(3) > 0 ? pool_[pool_.size() - 1 - below(2)] : pool_[below(pool_.size())]; }

  /// A view with the same shape: permuted, broadcast or reshaped.
  Tensor view_of(const Tensor& x) {
    const int dim = below(4);
    switch (below(8)) {
      case 0:
        return x.transpose(1 + below(3), 1 + below(3));
      case 1:
        return x.slice(dim, 1, 2).expand(shape);
      case 2:
        return (x.reshape({-1, 4}) + 1).reshape(shape);
      default:
        return x;
    }
  }

  /// Inputs are never edited, as the graph would rightly refuse those that the state aliases.
  Tensor edited() {
    Tensor target = any() * 1;
    pool_.push_back(below(2) == 0 ? target : sin(target));
    const int dim = 1 + below(3);
    const Tensor other = any().to(target.dtype());
    switch (below(4)) {
      case 0:
        return target.add_(view_of(other));
      case 1:
        target.slice(dim, 0, 3).mul_(other.slice(dim, 3, 6));
        return target;
      case 2:
        target.slice(dim, 1, 6).copy_(target.slice(dim, 0, 5));
        return target;
      default:
        return target.copy_(other);
    }
  }

  Tensor filter(int64_t size) {
    const Tensor values = tanh(any().to(DType::f32)).flatten() / (2 * size);
    return values.slice(0, 0, side * side * size * size).view({side, side, size, size});
  }

  Tensor layer(const Tensor& x) {
    const Tensor y = x.to(DType::f32);
    switch (below(8)) {
      case 0:
        return layer_norm(y + any().to(DType::f32), {side});
      case 1:
        return relu(batch_norm(y, {}, {}, {}, {}, true));
      case 2:
        return gelu(matmul(y, any()[0][0].to(DType::f32)), GeluForm::tanh);
      case 3:
        return interpolate(max_pool2d(relu(y), 2), {.scale_factor = 2});
      case 4:
        return silu(batch_norm(y, {}, {}, {}, {}, true)) + any().to(DType::f32);
      case 5:
        return conv2d(y, filter(3), {}, {.padding = 1});
      case 6:
        return interpolate(conv2d(y, filter(2), {}, {.stride = 2}), {.scale_factor = 2});
      default:
        return y - y.mean(below(4), true);
    }
  }

  Tensor indexed(const Tensor& a, const Tensor& b) {
    using namespace indexing;
    const int dim = 1 + below(3);
    // Positions from -6 to 5 that depend on the data, with repeats.
    const Tensor picks =
        remainder((b[0][0][0] * 100).nan_to_num(0, 0, 0).clamp(-1e4, 1e4).to(DType::i64), 2 * side) - side;
    switch (below(10)) {
      case 0:
        return a.index({Slice(), picks.unsqueeze(1), Slice(), picks}).permute({2, 0, 3, 1});
      case 1:
        return (a * 1).index_put_({b > 0}, 0.5);
      case 2:
        return (a * 1).index_put_({Ellipsis, picks}, b, below(2) == 0);
      case 3:
        return a.scatter(dim, b.argsort(dim), b.to(a.dtype()));
      case 4:
        return a.masked_scatter(b.narrow(3, 0, 1) > 0, b.to(a.dtype()));
      case 5:
        return a.narrow(dim, 0, 3).repeat_interleave(2, dim).roll(below(9), below(4));
      case 6:
        return tanh(a).cumprod(dim) + b.cummax(dim).values;
      case 7:
        return einsum("nabc,ncdd->nadb", {tanh(a).to(DType::f32), tanh(b).to(DType::f32)});
      case 8: {
        Tensor copy = a.clone();
        copy.diagonal(below(3) - 1, 1, 3).mul_(b.median(dim).values.narrow(2, 0, 1));
        return copy;
      }
      default:
        return bucketize(a, linspace(-1, 1, 5, {.device = a.device()})) *
               one_hot(picks + side, 2 * side).t().slice(0, side).to(b.dtype());
    }
  }

  Tensor next() {
    const Tensor a = view_of(any());
    const Tensor b = view_of(any());
    if (indexes_ && below(2) == 0) return indexed(a, b);
    constexpr std::array dtypes{DType::f64, DType::f32, DType::f16, DType::bf16};
    switch (below(13)) {
      case 0:
        return a + b;
      case 1:
        return tanh(a * b);
      case 2:
        return a / (abs(b) + 1.5);
      case 3:
        return where(a > b, a * 0.3, 2);
      case 4:
        return erf(a) - sigmoid(b);
      case 5:
        return relu(a);
      case 6:
        return clamp(a, -2, 2).to(dtypes.at(below(dtypes.size())));
      case 7:
        return remainder((a * 3).to(DType::i32), 3).to(DType::f32) + logical_and(a > 0, b < 0);
      case 8:
        return cat({a.slice(3, 2), b.slice(3, 0, 2).to(a.dtype())}, 3).contiguous();
      case 9:
      case 10:
        return edited();
      default:
        return layer(a);
    }
  }

  std::mt19937_64 dice_;
  bool indexes_;
  std::vector<Tensor> pool_;
};

/// Returns how many launches were saved.
int64_t check_expression(uint64_t seed, bool indexes = false) {
  INFO("seed " << seed);
  const std::vector<Tensor> own{noise(Expression::shape), noise(Expression::shape, DType::bf16)};
  const std::vector<Tensor> twin{own[0].clone(), own[1].clone()};
  auto step = graph([&](const std::vector<Tensor>& inputs) { return Expression(seed, indexes).run(inputs, own); });
  for (int call = 0; call < 4; ++call) {
    const std::vector<Tensor> inputs{noise(Expression::shape), noise({2, 6, 6, 6}).permute({0, 3, 1, 2})};
    const std::vector<Tensor> actual = step(inputs);
    const std::vector<Tensor> expected = Expression(seed, indexes).run(inputs, twin);
    // A GPU's last bits can flip a comparison or a 16-bit rounding.
    for (size_t index = 0; index < actual.size(); ++index) REQUIRE_AS_EAGER(actual[index], expected[index], 0.1);
    REQUIRE_AS_EAGER(own[0], twin[0], 0.1);
    twin[0].copy_(own[0]);
  }
  REQUIRE(step.stats().replays == 2);
  return step.stats().recorded_launches - step.stats().launches;
}

}  // namespace

TEST_CASE("graph: random expressions give their eager results", "[device][math][heavy]") {
  int64_t saved = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) saved += check_expression(seed);
  CHECK(saved > 3000);
}

// Only on the CPU, where replays are exact. Elsewhere one last bit could change an index.
TEST_CASE("graph: random expressions with indexing give their eager results", "[math]") {
  for (uint64_t seed = 0; seed < 60; ++seed) check_expression(seed, true);
}

TEST_CASE("graph: 20,000 more random expressions give their eager results", "[.slow]") {
  for (uint64_t seed = 1000; seed < 21000; ++seed) check_expression(seed);
}

TEST_CASE("graph: work that nothing needs is dropped, and a chain becomes one launch") {
  const Tensor bias = noise({5});
  auto step = graph([&](const Tensor& x) {
    exp(matmul(x, x.transpose(0, 1))).sum();
    return sigmoid((x + bias).to(DType::bf16) * 2).to(DType::f64);
  });
  const Tensor x = noise({300, 5});
  for (int call = 0; call < 3; ++call) step(x);
  CHECK(step.stats().recorded_launches == 8);
  CHECK(step.stats().launches == 1);
  CHECK(test::operations_of([&] { step(x); }).contains("add+copy+mul+sigmoid+copy"));
}

TEST_CASE("graph: temporaries share memory once they are done with", "[device]") {
  const Tensor weight = noise({64, 64});
  auto step = graph(
      [&](Tensor x) {
        for (int layer = 0; layer < 20; ++layer) x = sin(matmul(x, weight));
        return x;
      },
      {.fuse = false});
  for (int call = 0; call < 3; ++call) step(noise({64, 64}));
  CHECK(step.stats().launches == 40);
  CHECK(step.stats().arena_bytes == 2 * 64 * 64 * 4);
}

TEST_CASE("graph: a plainly written MLP gets epilogues, and its gradients are written in place", "[device][math]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16, DType::f16);
  const int64_t hidden = GENERATE(16, 13);
  const std::vector<Tensor> p{noise({2, 3, 7}, dtype), noise({hidden, 7}, dtype), noise({hidden}, dtype),
                              noise({9, hidden}, dtype), noise({9}, dtype)};
  const auto network = [&] { return relu(linear(gelu(linear(p[0], p[1], p[2]), GeluForm::tanh), p[3], p[4])); };
  const Names names = replayed(p, network);
  // A GPU leaves ReLU out, since that epilogue would lose NaN.
  CHECK(names.count("MatmulActivation") == (test::device().is_cuda() ? 1 : 2));
  CHECK(names.count("MatmulGeluGrad") == 1);
  // But for f16, the first bias's gradient is summed with GELU's.
  CHECK(names.count("MatmulAndSums") == (dtype == DType::f16 ? 1 : 0));
  CHECK_FALSE(names.contains("Reduce"));
  CHECK(names.count("ActivationGradAndSums") == 1);
  CHECK_FALSE(replayed(p, network, {.fuse = false}).contains("MatmulActivation"));
}

TEST_CASE("graph: residuals join their LayerNorm, forward and backward", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::f16);
  const std::vector<Tensor> p{noise({3, 5, 19}, dtype), noise({19}, dtype), noise({19}, dtype)};
  const Names names = replayed(p, [&] {
    Tensor x = sin(p[0]);
    for (int layer = 0; layer < 3; ++layer) x = x + tanh(layer_norm(x, {19}, p[1], p[2]));
    return x;
  });
  CHECK(names.count("AddLayerNorm") == 2);
  CHECK(names.count("LayerNormGradAdd") == 3);
}

TEST_CASE("graph: a decoder's RMSNorm, rotation, packed attention and SwiGLU replay as single launches", "[device]") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const std::vector<Tensor> p{noise({2, 6, 2, 16}, dtype), noise({16}, dtype)};
  const Tensor positions = remainder(arange(12, {.device = test::device()}), 4).view({2, 6});
  const Tensor table = rotary_table(positions.unsqueeze(1), noise({8}));
  const Names names = replayed(p, [&] {
    Tensor x = sin(p[0]);
    const Tensor heads = rotary_embedding(rms_norm(x, {16}, p[1]).transpose(1, 2), {.table = table});
    x = x +
        scaled_dot_product_attention(heads, heads, heads, {.is_causal = true, .positions = positions}).transpose(1, 2);
    return swiglu(rms_norm(x, {16}, p[1]), x);
  });
  CHECK(names.count("RMSNorm") == 1);
  CHECK(names.count("AddLayerNorm") == 1);
  CHECK(names.count("Rotate") == 2);
  CHECK(names.count("Attention") == 1);
  CHECK(names.count("AttentionGrad") == 1);
  CHECK_FALSE(names.contains("Reduce"));
}

TEST_CASE("graph: a LayerNorm's gradient sums that of the bias before it", "[device][math]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  const std::vector<Tensor> p{noise({3, 5, 16}, dtype), noise({16, 16}, dtype) / 4, noise({16}, dtype),
                              noise({16}, dtype)};
  const Names names = replayed(p, [&] {
    Tensor x = linear(p[0], p[1], p[2]);
    x = x + linear(layer_norm(x, {16}, p[3]), p[1], p[2]);
    return layer_norm(x, {16});
  });
  CHECK(names.count("LayerNormGradAdd") == 2);
  CHECK_FALSE(names.contains("Reduce"));
  CHECK_FALSE(names.contains("MatmulAndSums"));
}

TEST_CASE("graph: a residual joins the BatchNorm before it, forward and backward", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  const bool pools = GENERATE(false, true);
  const std::vector<Tensor> p{noise({3, 4, 6, 8}, dtype).permute({0, 3, 1, 2}).detach()};
  const auto unit = [](const Tensor& x) { return silu(batch_norm(x, {}, {}, {}, {}, true)); };
  const Names names = replayed(p, [&] {
    const Tensor x = pools ? max_pool2d(unit(p[0]), 2) : unit(p[0]);
    return avg_pool2d(x + unit(x), 1);
  });
  CHECK(names.count("BatchNormTail") == 2);
  CHECK(names.count("BatchNormTailGrad") == 2);
  CHECK_FALSE(names.contains("add"));
}

TEST_CASE("graph: on a GPU, a convolution over patches is a matrix product", "[cuda]") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const int64_t filters = GENERATE(1, 8);
  const Tensor images = GENERATE(false, true) ? noise({2, 3, 9, 7}) : noise({2, 9, 7, 3}).permute({0, 3, 1, 2});
  const std::vector<Tensor> p{noise({filters, 3, 4, 2}), noise({filters})};
  const AutocastGuard autocast(dtype == DType::f32 ? std::nullopt : std::optional(dtype));
  const Names names = replayed(p, [&] { return conv2d(images, p[0], p[1], {.stride = {4, 2}}); });
  CHECK_FALSE(names.contains("Conv2d"));
  CHECK_FALSE(names.contains("Conv2dWeightGrad"));
  CHECK(replayed(p, [&] { return conv2d(images, p[0], p[1], {.stride = 2}); }).contains("Conv2d"));
  CHECK(replayed(p, [&] { return conv2d(images, p[0], p[1], {.stride = {4, 2}, .padding = 1}); }).contains("Conv2d"));
}

TEST_CASE("graph: unrelated maps of single elements share a launch", "[device]") {
  const std::vector<Tensor> counts{full({}, 0).to(test::device()), full({1}, 5).to(test::device()), noise({}) * 0};
  auto step = graph([&] {
    for (const Tensor& count : counts) count.add_(1);
  });
  for (int call = 0; call < 4; ++call) step();
  CHECK(step.stats().launches == 1);
  for (size_t index = 0; index < counts.size(); ++index) CHECK(counts[index].item<double>() == (index == 1 ? 9 : 4));
}

TEST_CASE("graph: BatchNorm takes in its activation and pooling", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  const int form = GENERATE(0, 1, 2);
  const auto activate = [&](const Tensor& x) { return form == 0 ? relu(x) : (form == 1 ? gelu(x) : silu(x)); };
  const DType wide = detail::compute_type(dtype);
  const std::vector<Tensor> p{noise({3, 8, 4, 6}, dtype), noise({8}, wide), noise({8}, wide)};
  const auto unit = [&](const Tensor& x) { return activate(batch_norm(x, {}, {}, p[1], p[2], true)); };

  const Names pooled = replayed(p, [&] { return max_pool2d(unit(p[0]), 2); });
  CHECK(pooled.contains("BatchNormTail"));
  CHECK(pooled.contains("BatchNormTailGrad"));
  CHECK_FALSE(pooled.contains("Pool2d"));
  CHECK_FALSE(pooled.contains("Pool2dGrad"));

  CHECK(replayed(p, [&] {
          return recompute([&](const Tensor& x) { return max_pool2d(unit(x), 2); }, p[0]);
        }).count("BatchNormTail") == 2);
  // Another window, an odd side, and a second user of the activation.
  CHECK(replayed(p, [&] { return max_pool2d(unit(p[0]), 3); }).contains("Pool2d"));
  CHECK(replayed(p, [&] { return max_pool2d(unit(p[0].slice(3, 1)), 2); }).contains("Pool2d"));
  replayed(p, [&] {
    const Tensor activated = unit(p[0]);
    return max_pool2d(activated, 2) + activated.mean();
  });
}

TEST_CASE("graph: ReLU moves behind max pooling, with ties and overlapping windows too", "[device]") {
  const int64_t stride = GENERATE(1, 2);
  const Tensor x = round(noise({2, 7, 7, 3})).permute({0, 3, 1, 2}).detach();
  const auto network = [&] { return max_pool2d(relu(x * 2), 3, {.stride = stride, .padding = 1}); };
  replayed({x}, network);

  auto step = graph([&] {
    const NoGradGuard no_grad;
    return max_pool2d(relu(x), 7);
  });
  for (int call = 0; call < 3; ++call) step();
  CHECK(step.stats().arena_bytes == 512);
}

TEST_CASE("graph: on a CPU, ReLU and pooling join the convolution before them") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const Tensor images = noise({16, 3, 14, 14}, dtype);
  const std::vector<Tensor> p{noise({6, 3, 3, 3}, dtype), noise({6}, dtype), noise({16, 6, 3, 3}, dtype),
                              noise({4, 16, 1, 1}, dtype)};
  const auto pooled = [](const Tensor& x) { return max_pool2d(relu(x), 2); };
  const Names names =
      replayed(p, [&] { return pooled(conv2d(pooled(conv2d(pooled(conv2d(images, p[0], p[1])), p[2])), p[3])); });
  CHECK(names.count("Conv2dReluPool") == 2);
  CHECK(names.count("ReluPool") == 1);
  CHECK(names.count("Conv2dReluPoolWeightGrad") == 1);
  CHECK(names.count("ReluPoolGrad") == 2);
  CHECK_FALSE(names.contains("Pool2d"));

  // A convolution's result that something else reads is still stored, and so is an activation.
  const Names shared = replayed({p[0]}, [&] {
    const Tensor y = conv2d(images, p[0]);
    return pooled(y) + y.mean();
  });
  CHECK(shared.contains("ReluPool"));
  CHECK(replayed({p[0]}, [&] {
          const Tensor y = relu(conv2d(images, p[0]));
          return max_pool2d(y, 2) + y.mean();
        }).contains("Pool2d"));
}

}  // namespace graph_rewrite_test
