#include <limits>

#include "autograd/ops.h"
#include "tests/support/test.h"

namespace ops_errors {

// Every misuse gives an Error that names the operation and the values.

using namespace tessera;

namespace {

struct Misuse {
  const char* expression;
  void (*run)();
  std::vector<std::string> parts;
};

#define MISUSE(expression, ...)                                         \
  Misuse {                                                              \
    #expression, [] { static_cast<void>(expression); }, { __VA_ARGS__ } \
  }

void check_refused(const std::vector<Misuse>& table) {
  for (const Misuse& misuse : table) {
    INFO(misuse.expression);
    std::string message = "(no Error)";
    try {
      misuse.run();
      synchronize(test::device());
    } catch (const Error& error) {
      message = error.what();
    }
    for (const std::string& part : misuse.parts) CHECK_THAT(message, Catch::Matchers::ContainsSubstring(part));
  }
  // The device is still usable, and no error is left pending.
  CHECK(ones({3}, {.device = test::device()}).sum().item<float>() == 3);
}

Tensor typed(DType dtype, const Shape& shape) { return ones(shape, {.dtype = dtype, .device = test::device()}); }
Tensor x(const Shape& shape) { return typed(DType::f32, shape); }
Tensor ints(const Shape& shape) { return typed(DType::i64, shape); }
Tensor bools(const Shape& shape) { return typed(DType::boolean, shape); }
Tensor doubles(const Shape& shape) { return typed(DType::f64, shape); }
Tensor picks(std::initializer_list<int64_t> values) { return tensor(values, {.device = test::device()}); }
Tensor meta(const Shape& shape, DType dtype = DType::f32) {
  return ones(shape, {.dtype = dtype, .device = Device::meta()});
}

Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options = {}) {
  return scaled_dot_product_attention(query, key, value, options);
}

Tensor attend(const AttentionOptions& options) { return attend(x({3, 4}), x({5, 4}), x({5, 2}), options); }
Tensor convolve(const ConvOptions& options) { return conv2d(x({1, 4, 5, 5}), x({2, 4, 3, 3}), {}, options); }

const Tensor none;
constexpr int64_t huge = std::numeric_limits<int64_t>::max();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

}  // namespace

TEST_CASE("wrong shapes are refused", "[device]") {
  check_refused({
      MISUSE(x({2, 3}) + x({4}), "add", "[2, 3]", "[4]"),
      MISUSE(x({2, 3}) * x({0}), "mul", "[2, 3]", "[0]"),
      MISUSE(where(bools({2}), x({3}), 0), "where", "[2]", "[3]"),
      MISUSE(lerp(x({2}), x({3}), 0.5), "lerp", "[2]", "[3]"),
      MISUSE(allclose(x({2}), x({3})), "allclose", "[2]", "[3]"),
      MISUSE(x({3}).add_(x({2, 3})), "add_", "[3]", "[2, 3]"),
      MISUSE(x({3}).copy_(x({4})), "copy_", "[3]", "[4]"),
      MISUSE(x({1}).expand({3}).add_(1), "add_", "[3]"),
      MISUSE(x({2}).item<float>(), "item", "[2]"),
      MISUSE(x({0}).item<float>(), "item", "[0]"),
      MISUSE(zeros({2, -1}), "zeros", "[2, -1]"),
      MISUSE(randn({huge, 2}), "randn", "9223372036854775807"),
      MISUSE(eye(-1), "eye", "-1"),
      MISUSE(randperm(-1), "randperm", "-1"),
      MISUSE(from_vector(std::vector<float>(5), {2, 3}), "from_vector", "5", "[2, 3]"),
      MISUSE(tensor({{1, 2, 3}, {4}}), "tensor", "3", "1"),
      MISUSE(x({2, 3}).view({4}), "view", "[2, 3]", "[4]"),
      MISUSE(x({2, 3}).t().view({6}), "view", "[3, 2]", "reshape"),
      MISUSE(x({2, 3}).reshape({-1, -1}), "reshape", "[-1, -1]"),
      MISUSE(x({2, 3}).reshape({-2, -3}), "reshape", "[-2, -3]"),
      MISUSE(x({0}).reshape({int64_t{1} << 32, int64_t{1} << 32}), "reshape", "4294967296"),
      MISUSE(x({2, 6}).unflatten(1, {4, 2}), "unflatten", "6", "[4, 2]"),
      MISUSE(x({2, 3}).expand({4, 3}), "expand", "[2, 3]", "[4, 3]"),
      MISUSE(x({2, 3}).expand({3}), "expand", "[2, 3]", "[3]"),
      MISUSE(x({1, 1}).expand({huge, huge}), "expand", "9223372036854775807"),
      MISUSE(x({2, 3, 4}).t(), "t:", "[2, 3, 4]"),
      MISUSE(x({1, 1, 1, 1, 1, 1, 1, 1}).unsqueeze(0), "unsqueeze", "[1, 1, 1, 1, 1, 1, 1, 1]"),
      MISUSE(x({5}).split_with_sizes({2, 2}), "split_with_sizes", "5", "2, 2"),
      MISUSE(x({5}).split_with_sizes({7, -2}), "split_with_sizes", "5", "-2"),
      MISUSE(x({2, 3}).gather(0, ints({2})), "gather", "[2, 3]", "[2]"),
      MISUSE(x({2, 3}).gather(0, ints({2, 4})), "gather", "[2, 3]", "[2, 4]"),
      MISUSE(x({2, 3}).index_select(0, ints({1, 2})), "index_select", "[1, 2]"),
      MISUSE(x({0, 3}).amax(0), "amax", "[0, 3]"),
      MISUSE(x({0}).argmin(), "argmin", "[0]"),
      MISUSE(cat({}), "cat"),
      MISUSE(stack({}), "stack"),
      MISUSE(cat({x({2, 3}), x({2, 4})}), "cat", "[2, 3]", "[2, 4]"),
      MISUSE(cat({x({2, 3}), x({3})}), "cat", "[2, 3]", "[3]"),
      MISUSE(stack({x({2}), x({3})}), "stack", "[2]", "[3]"),
      MISUSE(pad(x({3}), {1, 1, 1, 1}), "pad", "[3]"),
      MISUSE(pad(x({3}), {-2, -2}), "pad", "[3]", "-2"),
      MISUSE(pad(x({3}), {3, 0}, {.mode = PadMode::reflect}), "pad", "[3]"),
      MISUSE(pad(x({0}), {1, 0}, {.mode = PadMode::replicate}), "pad", "[0]"),
      MISUSE(matmul(x({2, 3}), x({4, 5})), "matmul", "[2, 3]", "[4, 5]"),
      MISUSE(matmul(x({}), x({3})), "matmul", "[]"),
      MISUSE(matmul(x({2, 1, 3}), x({4, 3, 1})), "matmul", "[2", "[4"),
      MISUSE(linear(x({8, 5}), x({2, 7})), "linear", "[8, 5]", "[2, 7]"),
      MISUSE(linear(x({}), x({2, 1})), "linear", "[]"),
      MISUSE(linear(x({8, 5}), x({1, 2, 5})), "linear", "[1, 2, 5]"),
      MISUSE(linear(x({8, 5}), x({2, 5}), x({3})), "linear", "[3]", "2"),
      MISUSE(embedding(ints({2}), x({5})), "embedding", "[5]"),
      MISUSE(conv2d(x({5, 5}), x({2, 1, 3, 3})), "conv2d", "[5, 5]"),
      MISUSE(conv2d(x({1, 3, 5, 5}), x({2, 3, 3})), "conv2d", "[2, 3, 3]"),
      MISUSE(conv2d(x({1, 3, 5, 5}), x({2, 4, 3, 3})), "conv2d", "[1, 3, 5, 5]", "[2, 4, 3, 3]"),
      MISUSE(conv2d(x({1, 3, 2, 2}), x({2, 3, 3, 3})), "conv2d", "[1, 3, 2, 2]", "3x3"),
      MISUSE(conv2d(x({1, 3, 5, 5}), x({2, 3, 0, 3})), "conv2d", "0, 3]"),
      MISUSE(conv2d(x({1, 3, 5, 5}), x({2, 3, 3, 3}), x({7})), "conv2d", "[7]"),
      MISUSE(max_pool2d(x({4, 4}), 2), "max_pool2d", "[4, 4]"),
      MISUSE(avg_pool2d(x({1, 1, 4, 4}), 7), "avg_pool2d", "4, 4]", "7"),
      MISUSE(adaptive_max_pool2d(x({1, 1, 0, 4}), 2), "adaptive_max_pool2d", "0, 4]"),
      MISUSE(layer_norm(x({2, 3}), {4}), "layer_norm", "[2, 3]", "[4]"),
      MISUSE(layer_norm(x({3}), {2, 3}), "layer_norm", "[2, 3]", "[3]"),
      MISUSE(layer_norm(x({2, 3}), {3}, x({3}), x({5})), "layer_norm", "[3]", "[5]"),
      MISUSE(batch_norm(x({3}), x({3}), x({3})), "batch_norm", "[3]"),
      MISUSE(batch_norm(x({2, 3}), x({3}), x({5})), "batch_norm", "3", "[5]"),
      MISUSE(batch_norm(x({2, 3}), x({3}), x({3}), x({4})), "batch_norm", "3", "[4]"),
      MISUSE(batch_norm(x({1, 3}), {}, {}, {}, {}, true), "batch_norm", "[1, 3]"),
      MISUSE(cross_entropy(x({4, 3}), ints({5})), "cross_entropy", "[4, 3]", "[5]"),
      MISUSE(cross_entropy(x({4, 3}), ints({4, 1})), "cross_entropy", "[4, 3]", "[4, 1]"),
      MISUSE(cross_entropy(x({4, 3}), x({4})), "cross_entropy", "[4, 3]", "[4]"),
      MISUSE(cross_entropy(x({}), ints({})), "cross_entropy", "[]"),
      MISUSE(mse_loss(x({4, 1}), x({4})), "mse_loss", "[4, 1]", "[4]"),
      MISUSE(binary_cross_entropy_with_logits(x({4, 1}), x({4})), "binary_cross_entropy", "[4, 1]", "[4]"),
      MISUSE(attend(x({4}), x({4}), x({4})), "attention", "[4]"),
      MISUSE(attend(x({3, 4}), x({5, 6}), x({5, 2})), "attention", "[3, 4]", "[5, 6]"),
      MISUSE(attend(x({3, 4}), x({5, 4}), x({6, 2})), "attention", "[5, 4]", "[6, 2]"),
      MISUSE(attend(x({2, 3, 4}), x({7, 5, 4}), x({7, 5, 2})), "attention", "[2", "[7"),
      MISUSE(attend({.attn_mask = bools({5, 3})}), "attention", "[5, 3]", "3, 5]"),
  });
}

TEST_CASE("wrong dimensions and options are refused", "[device]") {
  check_refused({
      MISUSE(x({2, 3}).size(2), "size", "2", "[2, 3]"),
      MISUSE(x({}).size(0), "size", "0", "scalar"),
      MISUSE(x({2, 3}).sum(5), "sum", "5", "[2, 3]"),
      MISUSE(x({2, 3}).mean({1, -1}), "mean", "[1, -1]"),
      MISUSE(x({2, 3}).var(-7), "var", "-7", "[2, 3]"),
      MISUSE(x({2, 3}).std(7), "std", "7", "[2, 3]"),
      MISUSE(x({2, 3}).norm(7), "norm", "7", "[2, 3]"),
      MISUSE(x({2, 3}).logsumexp(7), "logsumexp", "7", "[2, 3]"),
      MISUSE(x({2, 3}).any(7), "any", "7", "[2, 3]"),
      MISUSE(x({2, 3}).max(7), "max", "7", "[2, 3]"),
      MISUSE(x({2, 3}).argmax(7), "argmax", "7", "[2, 3]"),
      MISUSE(x({2, 3}).topk(7), "topk", "7", "3"),
      MISUSE(x({2, 3}).topk(-1), "topk", "-1"),
      MISUSE(x({2, 3}).transpose(0, 7), "transpose", "7", "[2, 3]"),
      MISUSE(x({2, 3}).permute({1, 1}), "permute", "[1, 1]"),
      MISUSE(x({2, 3}).permute({0}), "permute", "[0]", "[2, 3]"),
      MISUSE(x({2, 3}).flatten(1, 0), "flatten", "1", "0"),
      MISUSE(x({2, 3}).squeeze(7), "squeeze", "7", "[2, 3]"),
      MISUSE(x({2, 3}).unsqueeze(7), "unsqueeze", "7", "[2, 3]"),
      MISUSE(x({2, 3}).flip(7), "flip", "7", "[2, 3]"),
      MISUSE(x({}).unbind(), "unbind", "scalar"),
      MISUSE(x({})[0], "select", "scalar"),
      MISUSE(x({}).narrow(0, 0, 1), "narrow", "scalar"),
      MISUSE(x({}).slice(0), "slice", "scalar"),
      MISUSE(x({}).split(1), "split", "scalar"),
      MISUSE(x({}).chunk(1), "chunk", "scalar"),
      MISUSE(x({}).unflatten(0, {1}), "unflatten", "scalar"),
      MISUSE(x({5}).slice(0, 0, 5, 0), "slice", "step", "0"),
      MISUSE(x({5}).slice(0, 0, 5, -1), "slice", "step", "-1"),
      MISUSE(x({5}).split(-1), "split", "-1"),
      MISUSE(x({5}).chunk(0), "chunk", "0"),
      MISUSE(cat({x({2})}, 7), "cat", "7", "[2]"),
      MISUSE(stack({x({2})}, 7), "stack", "7", "[2]"),
      MISUSE(softmax(x({2, 3}), 7), "softmax", "7", "[2, 3]"),
      MISUSE(log_softmax(x({2, 3}), 7), "log_softmax", "7", "[2, 3]"),
      MISUSE(pad(x({3}), {1, 2, 7}), "pad", "3 amounts", "pair"),
      MISUSE(clamp(x({3}), {}), "clamp", "min", "max"),
      MISUSE(floor_divide(ints({3}), 0), "floor_divide", "0"),
      MISUSE(remainder(ints({3}), 0), "remainder", "0"),
      MISUSE(pow(ints({3}), -2), "pow", "-2"),
      MISUSE(arange(0, 5, 0), "arange", "0"),
      MISUSE(arange(not_a_number), "arange", "nan"),
      MISUSE(arange(1e30), "arange", "1e+30"),
      MISUSE(randint(5, 5, {2}), "randint", "5"),
      MISUSE(randint(0, 300, {2}, {.dtype = DType::u8}), "randint", "299", "u8"),
      MISUSE(dropout(x({3}), 1.5), "dropout", "1.5"),
      MISUSE(dropout(x({3}), not_a_number), "dropout", "nan"),
      MISUSE(drop_path(x({3}), -0.5), "drop_path", "-0.5"),
      MISUSE(convolve({.stride = 0}), "conv2d", "stride", "0"),
      MISUSE(convolve({.padding = -1}), "conv2d", "padding", "-1"),
      MISUSE(convolve({.padding = huge}), "conv2d", "9223372036854775807"),
      MISUSE(convolve({.dilation = 0}), "conv2d", "dilation", "0"),
      MISUSE(convolve({.groups = 0}), "conv2d", "group", "0"),
      MISUSE(convolve({.groups = 7}), "conv2d", "group", "7"),
      MISUSE(max_pool2d(x({1, 4, 4}), 0), "max_pool2d", "0"),
      MISUSE(max_pool2d(x({1, 4, 4}), 2, {.stride = 0}), "max_pool2d", "stride", "0"),
      MISUSE(avg_pool2d(x({1, 4, 4}), 2, {.padding = 3}), "avg_pool2d", "padding", "3"),
      MISUSE(adaptive_avg_pool2d(x({1, 4, 4}), -1), "adaptive_avg_pool2d", "-1"),
      MISUSE(cross_entropy(x({2, 3}), ints({2}), {.label_smoothing = 1.5}), "cross_entropy", "1.5"),
      MISUSE(attend({.dropout_p = 1.5}), "attention", "1.5"),
  });
}

TEST_CASE("indices and labels out of range are refused", "[device]") {
  check_refused({
      MISUSE(x({2, 3})[7], "select", "7", "2"),
      MISUSE(x({2, 3}).select(1, -7), "select", "-7", "3"),
      MISUSE(x({5}).narrow(0, 3, 4), "narrow", "3", "4", "5"),
      MISUSE(x({5}).narrow(0, 1, -2), "narrow", "-2"),
      MISUSE(x({5}).narrow(0, 1, huge), "narrow", "9223372036854775807"),
      MISUSE(x({5}).gather(0, picks({0, 7})), "gather", "7", "5"),
      MISUSE(x({5}).gather(0, picks({-1})), "gather", "-1", "5"),
      MISUSE(x({0}).gather(0, picks({0})), "gather", "0"),
      MISUSE(x({5, 2}).index_select(0, picks({int64_t{1} << 40})), "index_select", "1099511627776", "5"),
      MISUSE(x({5, 2}).index_select(1, picks({-1}).to(DType::i32)), "index_select", "-1", "2"),
      MISUSE(embedding(picks({1, 7}), x({5, 2})), "embedding", "7", "5"),
      MISUSE(embedding(picks({-1}), x({5, 2})), "embedding", "-1", "5"),
      MISUSE(embedding(picks({1}), x({5, 2}), 7), "embedding", "7", "5"),
      MISUSE(cross_entropy(x({2, 10}), picks({3, 12})), "cross_entropy", "12", "10"),
      MISUSE(cross_entropy(x({2, 10}), picks({-1, 2})), "cross_entropy", "-1", "10"),
      MISUSE(cross_entropy(x({1, 0}), picks({0})), "cross_entropy", "0"),
      MISUSE(cross_entropy(x({1, 3}), picks({-100}), {.ignore_index = 0}), "cross_entropy", "-100", "3"),
  });
}

TEST_CASE("wrong dtypes are refused", "[device]") {
  check_refused({
      MISUSE(-bools({2}), "neg", "bool"),
      MISUSE(bools({2}) - bools({2}), "sub", "bool"),
      MISUSE(where(x({2}), 1, 0), "where", "f32", "bool"),
      MISUSE(ints({2}).add_(0.5), "add_", "i64"),
      MISUSE(ints({2}).div_(2), "div_", "i64"),
      MISUSE(ints({2}).mul_(x({2})), "mul_", "i64", "f32"),
      MISUSE(ints({2}).requires_grad_(), "requires_grad", "i64"),
      MISUSE(zeros({2}, {.dtype = DType::i32, .requires_grad = true}), "requires_grad", "i32"),
      MISUSE(rand({2}, {.dtype = DType::i64}), "rand", "i64"),
      MISUSE(randn({2}, {.dtype = DType::u8}), "randn", "u8"),
      MISUSE(randperm(300, {.dtype = DType::u8}), "randperm", "u8"),
      MISUSE(ints({2}).mean(), "mean", "i64"),
      MISUSE(ints({2}).var(), "var", "i64"),
      MISUSE(ints({2}).norm(), "norm", "i64"),
      MISUSE(x({2}).gather(0, x({1})), "gather", "f32"),
      MISUSE(x({2}).index_select(0, bools({2})), "index_select", "bool"),
      MISUSE(embedding(x({1}), x({2, 2})), "embedding", "f32"),
      MISUSE(matmul(x({2, 2}), doubles({2, 2})), "matmul", "f32", "f64"),
      MISUSE(matmul(ints({2, 2}), ints({2, 2})), "matmul", "i64"),
      MISUSE(linear(doubles({2, 2}), x({2, 2})), "linear", "f32", "f64"),
      MISUSE(linear(x({2, 2}), x({2, 2}), ints({2})), "linear", "i64"),
      MISUSE(conv2d(typed(DType::u8, {1, 1, 3, 3}), x({1, 1, 3, 3})), "conv2d", "u8"),
      MISUSE(conv2d(doubles({1, 1, 3, 3}), x({1, 1, 3, 3})), "conv2d", "f32", "f64"),
      MISUSE(avg_pool2d(ints({1, 2, 2}), 2), "avg_pool2d", "i64"),
      MISUSE(softmax(ints({2}), 0), "softmax", "i64"),
      MISUSE(layer_norm(ints({2}), {2}), "layer_norm", "i64"),
      MISUSE(batch_norm(ints({2, 2}), x({2}), x({2})), "batch_norm", "i64"),
      MISUSE(batch_norm(x({2, 2}), ints({2}), ints({2}), {}, {}, true), "batch_norm", "i64"),
      MISUSE(cross_entropy(ints({2, 2}), ints({2})), "cross_entropy", "i64"),
      MISUSE(cross_entropy(x({2, 2}), bools({2})), "cross_entropy", "bool"),
      MISUSE(mse_loss(ints({2}), ints({2})), "mse_loss", "i64"),
      MISUSE(dropout(ints({2})), "dropout", "i64"),
      MISUSE(attend(x({3, 4}), doubles({5, 4}), x({5, 2})), "attention", "f32", "f64"),
      MISUSE(attend({.attn_mask = ints({3, 5})}), "attention", "i64"),
  });
}

TEST_CASE("tensors on different devices are refused", "[device]") {
  const std::string here = to_string(test::device());
  check_refused({
      MISUSE(x({2}) + meta({2}), "add", here, "meta"),
      MISUSE(meta({2}) / x({2}), "div", here, "meta"),
      MISUSE(x({2}) * meta({}), "mul", here, "meta"),
      MISUSE(x({0}) - meta({0}), "sub", here, "meta"),
      MISUSE(x({2}).mul_(meta({2})), "mul", here, "meta"),
      MISUSE(where(meta({2}, DType::boolean), x({2}), 0), "where", here, "meta"),
      MISUSE(equal(x({2}), meta({2})), "equal", here, "meta"),
      MISUSE(cat({x({2}), meta({2})}), "cat", here, "meta"),
      MISUSE(stack({meta({2}), x({2})}), "stack", here, "meta"),
      MISUSE(x({2}).gather(0, meta({1}, DType::i64)), "gather", here, "meta"),
      MISUSE(x({2}).index_select(0, meta({1}, DType::i64)), "index_select", here, "meta"),
      MISUSE(embedding(ints({1}), meta({2, 2})), "embedding", here, "meta"),
      MISUSE(matmul(x({2, 2}), meta({2, 2})), "matmul", here, "meta"),
      MISUSE(linear(x({2, 2}), meta({2, 2})), "linear", here, "meta"),
      MISUSE(linear(x({2, 2}), x({2, 2}), meta({2})), "linear", here, "meta"),
      MISUSE(conv2d(x({1, 1, 3, 3}), meta({1, 1, 3, 3})), "conv2d", here, "meta"),
      MISUSE(layer_norm(x({2, 2}), {2}, meta({2})), "layer_norm", here, "meta"),
      MISUSE(batch_norm(x({2, 2}), meta({2}), meta({2})), "batch_norm", here, "meta"),
      MISUSE(cross_entropy(x({2, 2}), meta({2}, DType::i64)), "cross_entropy", here, "meta"),
      MISUSE(mse_loss(x({2}), meta({2})), "mse_loss", here, "meta"),
      MISUSE(binary_cross_entropy_with_logits(x({2}), meta({2})), "binary_cross_entropy", here, "meta"),
      MISUSE(attend({.attn_mask = meta({3, 5})}), "attention", here, "meta"),
      MISUSE(x({2}).copy_(meta({2})), "copy", here, "meta"),
      MISUSE(meta({2}).cpu(), "meta", "no data"),
      MISUSE(meta({}).item<float>(), "meta", "no data"),
  });
  CHECK((meta({2}) * ones({})).device() == Device::meta());
  CHECK((x({2}) * full({}, 3)).sum().item<float>() == 6);
}

TEST_CASE("undefined tensors are refused", "[device]") {
  std::vector<Misuse> table = {
      MISUSE(none.shape(), "shape"),
      MISUSE(none.dtype(), "dtype"),
      MISUSE(none.item<float>(), "item"),
      MISUSE(none.numel(), "numel"),
      MISUSE(none.backward(), "backward"),
      MISUSE(none.to(DType::f64), "to"),
      MISUSE(none.clone(), "clone"),
      MISUSE(none.detach(), "detach"),
      MISUSE(none.reshape({1}), "reshape"),
      MISUSE(none.transpose(0, 1), "transpose"),
      MISUSE(none[0], "select"),
      MISUSE(none.sum(), "sum"),
      MISUSE(none.topk(1), "topk"),
      MISUSE(none.fill_(1), "fill_"),
      MISUSE(x({2}).copy_(none), "copy_"),
      MISUSE(x({2}).add_(none), "add_"),
      MISUSE(x({2}).gather(0, none), "gather"),
      MISUSE(x({2}) + none, "add"),
      MISUSE(none * 2, "mul"),
      MISUSE(relu(none), "relu"),
      MISUSE(where(none, 1, 0), "where"),
      MISUSE(zeros_like(none), "zeros_like"),
      MISUSE(cat({x({2}), none}), "cat"),
      MISUSE(stack({none}), "stack"),
      MISUSE(pad(none, {1, 1}), "pad"),
      MISUSE(matmul(x({2}), none), "matmul"),
      MISUSE(linear(x({2}), none), "linear"),
      MISUSE(embedding(none, x({2, 2})), "embedding"),
      MISUSE(conv2d(x({1, 1, 3, 3}), none), "conv2d"),
      MISUSE(max_pool2d(none, 2), "max_pool2d"),
      MISUSE(softmax(none, 0), "softmax"),
      MISUSE(layer_norm(none, {2}), "layer_norm"),
      MISUSE(batch_norm(none, x({2}), x({2})), "batch_norm"),
      MISUSE(cross_entropy(x({2, 2}), none), "cross_entropy"),
      MISUSE(mse_loss(x({2}), none), "mse_loss"),
      MISUSE(dropout(none), "dropout"),
      MISUSE(attend(x({3, 4}), x({5, 4}), none), "attention"),
  };
  for (Misuse& misuse : table) misuse.parts.emplace_back("undefined");
  table.push_back(MISUSE(batch_norm(x({2, 2}), none, none), "batch_norm", "running"));
  table.push_back(MISUSE(batch_norm(x({2, 2}), x({2}), none, {}, {}, true), "batch_norm", "running"));
  check_refused(table);
}

}  // namespace ops_errors
