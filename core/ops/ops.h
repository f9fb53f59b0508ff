#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "core/ops/elementwise_table.h"
#include "core/portable/philox.h"
#include "core/scalar.h"
#include "core/shape.h"

// The operations that a backend runs: their attributes, and the contract for their arrays.
//
// Arguments are checked before a launch, so kernels trust them. Unless an operation says otherwise:
// - every array is on the launch's device, has at least one element, and is aligned only to its element size;
// - T is one floating type, and A is compute_type(T), in which all sums accumulate;
// - "rows" means row-major and dense, "images" means [N, C, H, W] and channels-last;
// - an array marked `?` may be undefined, and outputs are overwritten and alias nothing.
namespace tessera::detail {

struct Launch;

namespace op {

/// out = fn(operands...). Inputs have the output's shape, any strides (0 included) and any dtypes; an undefined input
/// i stands for constants[i]. Operands are converted to `compute` (f32, f64 or i64), and the result to the output's
/// dtype. The output has any non-overlapping strides, and may be exactly one of the inputs. `copy` is also the cast
/// and the fill, and between equal dtypes it keeps every bit.
struct Map {
  static constexpr int max_operands = 4;
  Fn fn = Fn::copy;
  DType compute = DType::f32;
  std::array<Scalar, max_operands> constants{};
};

/// Copies a dense array to one of equal dtype, shape and strides on another device. Runs on the stream of the GPU
/// involved (between GPUs, the target's). From the host it never waits for the device and the source is free on
/// return; to the host the data has arrived on return.
struct Transfer {
  /// The host's array is pinned memory and the copy is only queued. The caller must wait before it touches that array.
  bool is_pinned = false;
};

/// (x) -> (out), of equal rank; the reduced dimensions are those where out has size 1. Any strides for x, dense out,
/// any dtypes; accumulates in compute_type(out). A floating sum is multiplied by `scale`. max and min pass NaN on.
struct Reduce {
  enum class Kind : uint8_t { sum, max, min };
  Kind kind = Kind::sum;
  double scale = 1;
};

/// (x: rows [R, C], any dtype) -> (values: rows [R, K], indices: i64 rows [R, K]), best first. NaN is the largest
/// value, and of equal values the lower index comes first. With K = 1 this is argmax or argmin.
struct TopK {
  bool largest = true;
};

/// (source, index: i64) -> (out), all of one rank and with any strides: out[.., i, ..] = source[.., index[.., i, ..],
/// ..] along `dim`. index has out's shape, and has zero strides where it selects whole slices. Any dtype. A bad index
/// gives zero and is reported under `subject`.
struct Gather {
  int dim = 0;
  const char* subject = "";
};

/// (source, index: i64) -> (out, which is added to): the adjoint of Gather. source and index have one shape; source is
/// T, and out is A. Bad indices are skipped and reported.
struct ScatterAdd {
  int dim = 0;
  const char* subject = "";
};

/// () -> (out: dense, one dimension, any dtype): out[i] = start + i * step, exact when both are integers.
struct Arange {
  Scalar start;
  Scalar step;
};

/// (place?) -> (out: rows, any dtype). The element at (i0, i1, ...) gets the value for the global index `first_index` +
/// sum(i * index_strides), so a shard can be filled alone. That value depends on the key, the distribution and the
/// index only; floating dtypes differ by rounding alone, and a rounded uniform value stays below `high`.
/// `place`, dense i64 [3], replaces the key's seed and stream and `first_index`, so that a replay can draw afresh.
struct Random {
  enum class Distribution : uint8_t {
    uniform,           ///< In [low, high).
    normal,            ///< With `mean` and `stddev`.
    truncated_normal,  ///< The same, conditioned on [low, high].
    integers,          ///< In [low, high), both integers.
    bernoulli,         ///< `high` with `probability`, else 0.
  };
  Distribution distribution = Distribution::uniform;
  Scalar low = 0.0;
  Scalar high = 1.0;
  double mean = 0;
  double stddev = 1;
  double probability = 0.5;
  PhiloxKey key{};
  int64_t first_index = 0;
  Shape index_strides{};
};

/// (a: [B, M, K], b: [B, K, N], bias?: dense [N]) -> (out: rows [B, M, N]): out (+)= a b + bias. Each of a and b has
/// stride 1 in one of its last two dimensions and a valid BLAS leading dimension as the other stride, even where a size
/// is 1; its batch stride is free, 0 included. a, b and bias are T; out is T, or A when there is no bias.
struct Matmul {
  bool accumulate = false;
};

struct ConvGeometry {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;
};

// On a GPU, the weight and its gradient may be channels-last in place of rows.

/// (x: images, weight: rows [O, C / groups, KH, KW], bias?: dense [O]) -> (y: images)
struct Conv2d : ConvGeometry {};
/// (dy: images, weight: rows) -> (dx: images)
struct Conv2dInputGrad : ConvGeometry {};
/// (dy: images, x: images) -> (dweight: rows, T or A; dbias?: dense [O], A)
struct Conv2dWeightGrad : ConvGeometry {};

struct PoolGeometry {
  enum class Kind : uint8_t { max, average };
  Kind kind = Kind::max;
  /// Windows then follow from the sizes, [floor(i * in / out), ceil((i + 1) * in / out)), and the rest is unused.
  bool adaptive = false;
  Size2 kernel = 1;
  Size2 stride = 1;
  Size2 padding = 0;  ///< At most half the kernel. In ceil mode the last window may also overhang the padding.
  bool count_include_pad = true;
};

/// (x: images) -> (y: images). max passes NaN on.
struct Pool2d : PoolGeometry {};
/// (dy, x, y: images) -> (dx: images). A window's gradient goes to its first maximum in row-major order.
struct Pool2dGrad : PoolGeometry {};

/// (x: images, weight?, bias?, running_mean?, running_var?) -> (y: images, mean, rstd, running_mean?, running_var?).
/// All but x and y are dense [C] of type A. Training normalises by the batch, which has N H W > 1, and where the
/// running statistics are given (as inputs and again as outputs) moves them by `momentum` towards the mean and the
/// unbiased variance. Otherwise it normalises by the running statistics, and y is the only defined output.
struct BatchNorm {
  bool training = true;
  double momentum = 0.1;
  double eps = 1e-5;
};
/// Of training mode: (dy: images, x: images, weight?, mean, rstd) -> (dx: images, dweight, dbias)
struct BatchNormGrad {};

/// (x: rows [R, C], weight?: A [C], bias?: A [C]) -> (y: rows, mean: A [R], rstd: A [R])
struct LayerNorm {
  double eps = 1e-5;
};
/// (dy: rows, x: rows, weight?, mean, rstd) -> (dx: rows, dweight?: A [C], dbias?: A [C])
struct LayerNormGrad {};

/// (x: rows [R, C]) -> (y: rows, T or A). A row of -inf gives NaN, or zeros under `zero_masked_rows`.
struct Softmax {
  bool log = false;
  bool zero_masked_rows = false;
};
/// (dy: rows, y: rows, of one type) -> (dx: rows, of that type)
struct SoftmaxGrad {
  bool log = false;
};

struct CrossEntropyRule {
  enum class Reduction : uint8_t { none, mean, sum };
  Reduction reduction = Reduction::mean;
  int64_t ignore_index = -100;
  double label_smoothing = 0;
};

/// (logits: rows [R, C], labels: dense i64 [R]) -> (loss: A, [R] or a scalar; logsumexp: A [R, 2], the top logit and
/// the rest; count: A scalar, the rows not ignored). A bad label is reported as "cross_entropy: label", and ignored.
struct CrossEntropy : CrossEntropyRule {};
/// (dloss: dense A, logits, labels, logsumexp, count) -> (dlogits: rows T). Ignored rows get zeros.
struct CrossEntropyGrad : CrossEntropyRule {};

struct AttentionRule {
  double scale = 1;
  bool causal = false;       ///< Query i sees keys 0 to i.
  double dropout_scale = 1;  ///< Multiplies the weights that dropout keeps.
};

/// (q: [B, H, L, D], k: [B, G, S, D], v: [B, G, S, E], mask?: T [B, H, L, S], added to the scores, kept?: rows T [B, H,
/// L, S], 0 where dropout clears a weight and 1 elsewhere) -> (out: [B, H, L, E], logsumexp: rows A [B, H, L]). G
/// divides H, and each head of k and v serves H / G consecutive heads of q. The last stride of q, k, v and out is 1,
/// and other strides are free. A query that sees no key gives zeros, with a logsumexp of 0. Optional: used only where
/// `Backend::supports` it, which then covers the gradient too. On a GPU the mask holds only 0 and -inf.
struct Attention : AttentionRule {};
/// (dout, q, k, v, mask?, out, logsumexp, kept?) -> (dq, dk, dv), with strides as above.
struct AttentionGrad : AttentionRule {};

/// (x: [N, C, H, W], windows: i64 rows [N, 3]) -> (y: [N, C, h, w]), of any one dtype and any strides. A window is
/// (top, left, flip): y[n, c, i, j] = x[n, c, top + i, left + (flip ? w - 1 - j : j)]. Outside x it reads `fill`, or
/// reflects about the edge pixel.
struct Crop {
  bool reflect = false;
  double fill = 0;
};

/// (x: [N, C, H, W], any dtype) -> (y: [N, C, h, w], floating), any strides. Equals PyTorch's `interpolate` with
/// align_corners off and antialias on (PIL's filters); nearest is its "nearest-exact".
struct Resize {
  enum class Filter : uint8_t { nearest, bilinear, bicubic };
  Filter filter = Filter::bilinear;
};

/// (any number of dense floating arrays, each of any dtype and possibly empty) -> (out: dense f64 [count]), the sum of
/// squares of each. For f32 and narrower, a sum is finite exactly when every element is.
struct SquaredNorms {};

// An update handles many parameters. Inputs: lr (f64 scalar), skip? (boolean scalar; when true, nothing changes), then
// per parameter: gradient, multiplier? (f64 scalar that the gradient is multiplied by first). Outputs are updated in
// place, per parameter: weight, copy? (16-bit; gets the new weight), then the state. A parameter's arrays are rows of
// one size, and all but the copy have one type, f32 or f64, which may differ between parameters. On a GPU the copy may
// also be a channels-last filter [O, C, KH, KW], in 16 or 32 bits.

/// State: velocity?, absent without momentum.
struct SgdUpdate {
  static constexpr int outputs_per_parameter = 3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// State: exp_avg, exp_avg_sq, step (i64 scalar, advanced first). With `beta2_growth` c > 0, step t uses
/// max(beta2, 1 - t^-c) in place of beta2, in the bias correction too.
struct AdamUpdate {
  static constexpr int outputs_per_parameter = 5;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled = false;  ///< AdamW's decay.
  double beta2_growth = 0;
};

// Fused operations, which graph mode makes from the ones above. They are optional. Each rounds what lies between its
// parts as those parts would, except on a GPU in a product's epilogue.

/// Several maps in one pass, over arrays as in Map. Values are numbered: first the inputs, then each instruction's
/// result. An output may be exactly one of the inputs.
struct FusedMap {
  static constexpr int max_arrays = 8;
  static constexpr int constant = -1;

  struct Instruction {
    Map map;
    std::array<int, Map::max_operands> operands{constant, constant, constant, constant};
    DType result = DType::f32;
  };

  std::vector<Instruction> instructions;
  std::vector<int> stored;  ///< For each output, an instruction's value, which has its dtype.
};

/// (a, b, bias?) -> (out, before?), with B = 1 and all of type T: before = a b + bias, and out = activation(before).
struct MatmulActivation {
  Fn activation = Fn::relu;  ///< relu, without `before`, or gelu_tanh.
};
/// (a, b, before: rows) -> (out, sums?: A [N]), likewise: out = gelu_tanh_grad(a b, before), and its columns' sums.
struct MatmulGeluGrad {};
/// (a, b) -> (out, sums: dense [M]), with B = 1 and outputs of type A: a Matmul, and the sums of a's rows. These are
/// the gradients of a linear layer's weight and bias.
struct MatmulAndSums : Matmul {};
/// (dy, x: rows [R, C]) -> (dx: rows, sums: A [C]): dx = slope(dy, x), which may be exactly either, and the sums of its
/// columns. Those are the gradient of the bias of the layer that made x.
struct ActivationGradAndSums {
  Fn slope = Fn::relu_grad;  ///< relu_grad, gelu_grad, gelu_tanh_grad or silu_grad.
};

/// (any number of channels-last filters [O, C, KH, KW], in 16 or 32 bits) -> (a copy of each: f32 rows)
struct CopyFilters {};

/// (x, weight?, bias?, residual) -> (y, mean, rstd, sum): a LayerNorm of sum = x + residual, which may be exactly
/// either.
struct AddLayerNorm : LayerNorm {};
/// (dy, x, weight?, mean, rstd, addend?) -> (dx, dweight?, dbias?, sums?: A [C]): a LayerNormGrad, with `addend` added
/// to dx, which may be exactly it. `sums` gets the sums of the columns of dx.
struct LayerNormGradAdd {};

/// What follows a BatchNorm in training.
struct NormTail {
  Fn activation = Fn::relu;  ///< relu, gelu, gelu_tanh or silu.
  bool pools = false;        ///< Then the maximum of each 2 by 2 pixels. H and W are even.
};
/// The arrays of a BatchNorm, with the tail's result in place of y. A last input, residual?, is added to that result.
struct BatchNormTail : BatchNorm {
  NormTail tail{};
};
/// (dresult, x, weight?, mean, rstd, bias?, addend?) -> (dx, dweight, dbias). It adds `addend` to dresult first, and
/// works the tail out again from x.
struct BatchNormTailGrad : NormTail {};

/// A user's kernel or a collective. Its arrays may be empty. The backend makes its device current and calls `run`.
struct Custom {
  std::string name;
  std::function<void(const Launch&)> run;
};

}  // namespace op

// clang-format off
#define TESSERA_KERNEL_OPS(X)                                                               \
  X(Map) X(Reduce) X(TopK) X(Gather) X(ScatterAdd) X(Arange) X(Random) X(Matmul)            \
  X(Conv2d) X(Conv2dInputGrad) X(Conv2dWeightGrad) X(Pool2d) X(Pool2dGrad)                  \
  X(BatchNorm) X(BatchNormGrad) X(LayerNorm) X(LayerNormGrad) X(Softmax) X(SoftmaxGrad)     \
  X(CrossEntropy) X(CrossEntropyGrad) X(Attention) X(AttentionGrad) X(Crop) X(Resize)       \
  X(SquaredNorms) X(SgdUpdate) X(AdamUpdate) X(FusedMap)
// These have a composed form, which a backend runs where it has no kernel.
#define TESSERA_COMPOSABLE_OPS(X)                                                           \
  X(MatmulActivation) X(MatmulGeluGrad) X(MatmulAndSums) X(AddLayerNorm) X(LayerNormGradAdd) \
  X(BatchNormTail) X(BatchNormTailGrad) X(ActivationGradAndSums) X(CopyFilters)
// clang-format on

#define TESSERA_ALTERNATIVE(Name) op::Name,
using Op =
    std::variant<TESSERA_KERNEL_OPS(TESSERA_ALTERNATIVE) TESSERA_COMPOSABLE_OPS(TESSERA_ALTERNATIVE) op::Transfer,
                 op::Custom>;
#undef TESSERA_ALTERNATIVE

}  // namespace tessera::detail
