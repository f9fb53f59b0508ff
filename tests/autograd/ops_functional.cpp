#include <cmath>

#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_functional {

using namespace tessera;
using test::Numbers;

namespace {

nn::Size3 triple(const Numbers& n, size_t index) { return {n[index], n[index + 1], n[index + 2]}; }
Reduction reduction(const Numbers& n) { return static_cast<Reduction>(n[0]); }
InterpolateMode mode(const Numbers& n) { return static_cast<InterpolateMode>(n[0]); }
UnfoldOptions patch_options(const Numbers& n) {
  return {.dilation = n.pair(2), .padding = n.pair(4), .stride = n.pair(6)};
}

Tensor same_convolution(const Tensor& x, const Tensor& weight, int64_t dilation) {
  if (weight.dim() == 3) return conv1d(x, weight, {}, {.dilation = dilation, .same_padding = true});
  if (weight.dim() == 4) return conv2d(x, weight, {}, {.dilation = dilation, .same_padding = true});
  return conv3d(x, weight, {}, {.dilation = dilation, .same_padding = true});
}

std::vector<Tensor> joined(const Tensor& plain, const ValuesAndIndices& indexed, const Tensor& extra = {}) {
  std::vector<Tensor> all{plain, indexed.values, indexed.indices};
  if (extra.defined()) all.push_back(extra);
  return all;
}

template <class Options>
Options max_options(const Numbers& n) {
  return {.stride = n[1], .padding = n[2], .ceil_mode = n.flag(4), .dilation = n[3]};
}

std::vector<Tensor> max_pools(const Tensor& x, const Numbers& n) {
  const auto signal = max_options<MaxPoolNdOptions<int64_t>>(n);
  const auto image = max_options<MaxPoolOptions>(n);
  const auto volume = max_options<MaxPoolNdOptions<nn::Size3>>(n);
  if (x.dim() == 2) return joined(max_pool1d(x, n[0], signal), max_pool1d_with_indices(x, n[0], signal));
  if (x.dim() == 3) return joined(max_pool2d(x, n[0], image), max_pool2d_with_indices(x, n[0], image));
  return joined(max_pool3d(x, n[0], volume), max_pool3d_with_indices(x, n[0], volume));
}

std::vector<Tensor> adaptive_pools(const Tensor& x, const Numbers& n) {
  if (n.all.size() == 1) {
    return joined(adaptive_max_pool1d(x, n[0]), adaptive_max_pool1d_with_indices(x, n[0]),
                  adaptive_avg_pool1d(x, n[0]));
  }
  if (n.all.size() == 2) {
    const Size2 size = n.pair(0);
    return joined(adaptive_max_pool2d(x, size), adaptive_max_pool2d_with_indices(x, size),
                  adaptive_avg_pool2d(x, size));
  }
  const nn::Size3 size = triple(n, 0);
  return joined(adaptive_max_pool3d(x, size), adaptive_max_pool3d_with_indices(x, size), adaptive_avg_pool3d(x, size));
}

std::vector<double> tenths_from(const Numbers& n, size_t first) {
  std::vector<double> factors;
  for (size_t index = first; index < n.all.size(); ++index) factors.push_back(n.divided(index, 10));
  return factors;
}

const test::OperationTable operations = {
    OP("softplus", softplus(a)),
    OP("logsigmoid", logsigmoid(a)),
    OP("elu", elu(a)),
    OP("leaky_relu", leaky_relu(a)),
    OP("relu6", relu6(a)),
    OP("hardswish", hardswish(a)),
    OP("hardsigmoid", hardsigmoid(a)),
    OP("activation options", {softplus(a, 2, 1), elu(a, 0.5), leaky_relu(a, -2)}),
    OP("glu", glu(a, n[0])),
    OP("dropout of channels off", {dropout2d(a, 0), dropout2d(a, 1), dropout3d(a, 0.5, false)}),

    OP("normalize", normalize(a, {.p = n.divided(0, 1), .dim = n[1], .eps = 0.25})),
    OP("cosine_similarity", cosine_similarity(a, b, n[0])),
    OP("weight_norm", weight_norm(a, b, n[0])),

    OP("conv1d", conv1d(a, b, c, {n[0], n[1], n[2], n[3]})),
    OP("conv3d", conv3d(a, b, c, {triple(n, 0), triple(n, 3), triple(n, 6), n[9]})),
    OP("same padding", same_convolution(a, b, n[0])),
    OP("conv_transpose1d", conv_transpose1d(a, b, c, {n[0], n[1], n[2], n[3], n[4]})),
    OP("conv_transpose3d", conv_transpose3d(a, b, c, {triple(n, 0), triple(n, 3), triple(n, 6), n[9], n[10]})),

    OP("max_pool", max_pools(a, n)),
    OP("avg_pool1d", avg_pool1d(a, n[0], {n[1], n[2], n.flag(3), n.flag(4)})),
    OP("avg_pool3d", avg_pool3d(a, n[0], {n[1], n[2], n.flag(3), n.flag(4)})),
    OP("divisor_override",
       {avg_pool2d(a[0], 3, {.stride = 2, .padding = 1, .ceil_mode = true, .divisor_override = n[0]}),
        avg_pool3d(a, {2, 1, 2}, {.divisor_override = n[0]})}),
    OP("adaptive pools", adaptive_pools(a, n)),

    OP("interpolate to sizes", interpolate(a, {.mode = mode(n), .align_corners = n.flag(1), .sizes = n.from(2)})),
    OP("interpolate by tenths",
       interpolate(a, {.mode = mode(n), .recompute_scale_factor = n.flag(1), .scale_factors = tenths_from(n, 2)})),
    OP("circular padding", pad(a, n.all, {.mode = PadMode::circular})),
    OP("grid_sample",
       grid_sample(a, b, {static_cast<GridSampleMode>(n[0]), static_cast<GridSamplePadding>(n[1]), n.flag(2)})),
    OP("unfold", unfold(a, n.pair(0), patch_options(n))),
    OP("fold", fold(a, 3, n.pair(0), patch_options(n))),
    OP("pixel_shuffle", pixel_shuffle(a, n[0])),
    OP("pixel_unshuffle", pixel_unshuffle(a, n[0])),

    OP("smooth_l1_loss", smooth_l1_loss(a, b, {.reduction = reduction(n), .beta = n.divided(1, 10)})),
    OP("huber_loss", huber_loss(a, b, {.reduction = reduction(n), .delta = n.divided(1, 10)})),
    OP("nll_loss", nll_loss(a, b, {.ignore_index = n[1], .reduction = reduction(n)})),
    OP("weighted nll_loss", nll_loss(a, b, {.weight = c, .reduction = reduction(n)})),
    OP("kl_div", kl_div(a, b, {.reduction = static_cast<KLDivReduction>(n[0]), .log_target = n.flag(1)})),
    OP("weighted losses", {mse_loss(a, b, {reduction(n), c}), l1_loss(a, b, {reduction(n), c}),
                           binary_cross_entropy_with_logits(a, b, {reduction(n), c}),
                           binary_cross_entropy_with_logits(a, b, {reduction(n), c, d})}),
};

}  // namespace

TEST_CASE("functional: activations, convolutions, pools, resampling and losses match PyTorch", "[device]") {
  test::check_operations("ops_functional", operations);
}

TEST_CASE("functional: one size serves every spatial dimension of interpolate", "[device]") {
  const Tensor signal = tensor({1.0, 2.0}, {.device = test::device()}).view({1, 1, 2});
  test::require_close(interpolate(signal, {.size = 4}).flatten(), {1, 1, 2, 2});
  REQUIRE(interpolate(signal.view({1, 1, 1, 1, 2}), {.size = 3}).shape() == Shape{1, 1, 3, 3, 3});
  REQUIRE_ERROR(interpolate(signal, {.size = Size2(2, 3)}), "interpolate", "[1, 1, 2]", "1 spatial");
}

TEST_CASE("functional: dropout of channels keeps or drops each channel whole", "[device]") {
  manual_seed(1);
  const Tensor x = ones({40, 50, 2, 3}, {.device = test::device()});
  for (const Tensor& y : {dropout1d(x.flatten(2), 0.25), dropout2d(x, 0.25), dropout3d(x.unsqueeze(2), 0.25),
                          dropout1d(x.view({2000, 6}), 0.25)}) {
    const Tensor channels = y.reshape({2000, 6});
    REQUIRE(equal(channels.amax(1), channels.amin(1)));
    REQUIRE(channels.max().item<double>() == Approx(4.0 / 3));
    // Four standard deviations.
    REQUIRE(std::abs((channels == 0).to(DType::f32).mean().item<double>() - 0.25) < 0.04);
  }
}

TEST_CASE("functional: hard Gumbel samples follow the softmax, and have the soft gradient", "[device]") {
  const Tensor logits = log(tensor({0.1, 0.3, 0.6}, {.device = test::device()})).requires_grad_();
  const auto sample = [&](bool hard) {
    manual_seed(2);
    logits.set_grad({});
    const Tensor y = gumbel_softmax(logits.unsqueeze(1).expand({3, 4000}), {.tau = 0.5, .hard = hard, .dim = 0});
    y[0].mean().backward();
    return std::pair(y.detach(), logits.grad());
  };
  const auto [soft, soft_gradient] = sample(false);
  const auto [hard, hard_gradient] = sample(true);
  REQUIRE(equal(hard, (soft == soft.amax(0, true)).to(DType::f32)));
  test::require_close(hard.mean(1), {0.1, 0.3, 0.6}, {.rtol = 0, .atol = 0.03});
  test::require_close(hard_gradient, soft_gradient);
  test::require_close(soft_gradient[0], (soft[0] * (1 - soft[0])).mean() / 0.5);
}

TEST_CASE("functional: errors name the operation and the values") {
  const Tensor signal = zeros({2, 3, 4});
  REQUIRE_ERROR(conv1d(signal, zeros({1, 2, 2})), "conv1d", "[2, 3, 4]", "2 channels");
  REQUIRE_ERROR(conv1d(signal, zeros({1, 3, 5})), "conv1d", "smaller than kernel [5]");
  REQUIRE_ERROR(conv1d(signal, zeros({1, 3, 2}), {}, {.stride = 2, .same_padding = true}), "conv1d", "stride of 1");
  REQUIRE_ERROR(conv3d(signal, zeros({1, 3, 1, 1, 1})), "conv3d", "[N, C, D, H, W]");
  REQUIRE_ERROR(conv_transpose1d(signal, zeros({3, 1, 2}), zeros({3})), "conv_transpose1d", "bias [3]", "[1]");
  REQUIRE_ERROR(max_pool1d(signal, 2, {.dilation = 0}), "max_pool1d", "dilation");
  REQUIRE_ERROR(avg_pool3d(signal.unsqueeze(0), 0), "avg_pool3d", "kernel");
  REQUIRE_ERROR(fold(signal, 3, 2), "fold", "[2, 3, 4]", "C * 4");
  REQUIRE_ERROR(grid_sample(signal, signal), "grid_sample", "[N, h, w, 2]");
  REQUIRE_ERROR(glu(signal, 1), "glu", "even");
  REQUIRE_ERROR(gumbel_softmax(signal, {.tau = 0}), "gumbel_softmax", "tau");
  REQUIRE_ERROR(dropout3d(signal), "dropout3d", "[2, 3, 4]");
  REQUIRE_ERROR(nll_loss(zeros({1, 3}), tensor({3})), "nll_loss: label", "3");
  constexpr LossOptions summed{.reduction = Reduction::sum};  // Released programs may declare these constexpr.
  CHECK(mse_loss(ones({4}), zeros({4}), summed).item<float>() == 4);
  REQUIRE_ERROR(mse_loss(signal, signal, {.pos_weight = ones({4})}), "mse_loss", "pos_weight");
  REQUIRE_ERROR(binary_cross_entropy_with_logits(signal, signal, {.weight = ones({3})}), "weight [3]", "[2, 3, 4]");
}

}  // namespace ops_functional
