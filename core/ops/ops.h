#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/ops/map.h"
#include "core/ops/operation.h"
#include "core/ops/random.h"
#include "core/scalar.h"
#include "core/shape.h"

// The operations that every backend has a kernel for. core/ops/operation.h explains how they are declared.
//
// Arguments are checked before a launch, so kernels trust them. Unless an operation says otherwise:
// - every array is on the launch's device, has at least one element, and is aligned only to its element size;
// - arrays have one floating type T, and A is compute_type(T), in which all sums accumulate;
// - "rows" means row-major and dense, and "images" means [N, C, H, W] and channels-last;
// - only an operand that is marked optional may be undefined.
namespace tessera::detail::op {

/// Copies a dense array to one of equal dtype, shape and strides on another device. It runs on the stream of the GPU
/// involved (between GPUs, the target's). From the host it never waits for the device and the source is free on
/// return; to the host the data has arrived on return.
struct Transfer {
  /// The host's array is pinned memory and the copy is only queued. The caller must wait before it touches that array.
  bool is_pinned = false;
  In source;
  Out target;

  TESSERA_OPERATION(Transfer, is_pinned, source, target)
  static double flops() { return 0; }
};

/// The best K of each row, best first. NaN is the largest value, and of equal values the lower index comes first. With
/// K = 1 this is argmax or argmin.
struct TopK {
  bool largest = true;
  In x;         ///< Rows [R, C], of any dtype.
  Out values;   ///< Rows [R, K].
  Out indices;  ///< Rows i64 [R, K].

  TESSERA_OPERATION(TopK, largest, x, values, indices)
  static double flops() { return 0; }
};

/// out[.., i, ..] = source[.., index[.., i, ..], ..] along `dim`, for arrays of one rank with any strides. A bad index
/// gives zero and is reported under `subject`.
struct Gather {
  int dim = 0;
  const char* subject = "";
  In source;  ///< Any dtype.
  In index;   ///< i64, of out's shape. It has zero strides where it selects whole slices.
  Out out;

  TESSERA_OPERATION(Gather, dim, subject, source, index, out)
  static double flops() { return 0; }
};

/// The adjoint of Gather, which adds to `out`. Bad indices are skipped and reported.
struct ScatterAdd {
  int dim = 0;
  const char* subject = "";
  In source;
  In index;   ///< i64, of source's shape.
  InOut out;  ///< A.

  TESSERA_OPERATION(ScatterAdd, dim, subject, source, index, out)
  static double flops() { return 0; }
};

/// out[i] = start + i * step, exactly when both are integers.
struct Arange {
  Scalar start;
  Scalar step;
  Out out;  ///< Dense, with one dimension, of any dtype.

  TESSERA_OPERATION(Arange, start, step, out)
  static double flops() { return 0; }
};

/// The FLOPs of a product whose left factor is `a`.
double product_flops(const Array& a, const Array& out);

/// out (+)= a b + bias. Each of a and b has stride 1 in one of its last two dimensions and a valid BLAS leading
/// dimension as the other stride, even where a size is 1. Its batch stride is free, 0 included.
struct Matmul {
  bool accumulate = false;
  In a;                 ///< [B, M, K].
  In b;                 ///< [B, K, N].
  In bias;              ///< Optional, dense [N].
  AccumulatingOut out;  ///< Rows [B, M, N]. It may be A when there is no bias.

  TESSERA_OPERATION(Matmul, accumulate, a, b, bias, out)
  double flops() const { return product_flops(a, out); }
};

struct ConvGeometry {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;

  TESSERA_FIELDS(stride, padding, dilation, groups)
};

/// The FLOPs of any of a convolution's three passes.
double convolution_flops(const Array& y, const Array& weight);

// On a GPU, the weight and its gradient may be channels-last in place of rows.

struct Conv2d {
  ConvGeometry geometry;
  In x;       ///< Images.
  In weight;  ///< Rows [O, C / groups, KH, KW].
  In bias;    ///< Optional, dense [O].
  Out y;      ///< Images.

  TESSERA_OPERATION(Conv2d, geometry, x, weight, bias, y)
  double flops() const { return convolution_flops(y, weight); }
};

struct Conv2dInputGrad {
  ConvGeometry geometry;
  In dy, weight;
  Out dx;

  TESSERA_OPERATION(Conv2dInputGrad, geometry, dy, weight, dx)
  double flops() const { return convolution_flops(dy, weight); }
};

struct Conv2dWeightGrad {
  ConvGeometry geometry;
  In dy, x;
  Out dweight;  ///< T or A.
  Out dbias;    ///< Optional, A.

  TESSERA_OPERATION(Conv2dWeightGrad, geometry, dy, x, dweight, dbias)
  double flops() const { return convolution_flops(dy, dweight); }
};

struct PoolGeometry {
  enum class Kind : uint8_t { max, average };

  Kind kind = Kind::max;
  /// Windows then follow from the sizes, [floor(i * in / out), ceil((i + 1) * in / out)), and the rest is unused.
  bool adaptive = false;
  Size2 kernel = 1;
  Size2 stride = 1;
  Size2 padding = 0;  ///< At most half the kernel. In ceil mode the last window may also overhang the padding.
  bool count_include_pad = true;

  TESSERA_FIELDS(kind, adaptive, kernel, stride, padding, count_include_pad)
};

/// Pools images. max passes NaN on.
struct Pool2d {
  PoolGeometry geometry;
  In x;
  Out y;

  TESSERA_OPERATION(Pool2d, geometry, x, y)
  static double flops() { return 0; }
};

/// A window's gradient goes to its first maximum in row-major order.
struct Pool2dGrad {
  PoolGeometry geometry;
  In dy, x, y;
  Out dx;

  TESSERA_OPERATION(Pool2dGrad, geometry, dy, x, y, dx)
  static double flops() { return 0; }
};

/// Training normalises by the batch, which has N H W > 1, and otherwise it normalises by the fixed statistics. x and y
/// are images, and all other operands are dense A [C].
struct BatchNorm {
  bool training = true;
  double momentum = 0.1;
  double eps = 1e-5;
  In x;
  In weight, bias;           ///< Optional.
  In fixed_mean, fixed_var;  ///< Only outside training.
  Out y;
  Out mean, rstd;  ///< Only in training.
  /// Optional, and only in training. They move by `momentum` towards the mean and the unbiased variance.
  InOut running_mean, running_var;

  TESSERA_OPERATION(BatchNorm, training, momentum, eps, x, weight, bias, fixed_mean, fixed_var, y, mean, rstd,
                    running_mean, running_var)
  static double flops() { return 0; }
};

/// The gradient of a BatchNorm in training.
struct BatchNormGrad {
  In dy, x;
  In weight;  ///< Optional.
  In mean, rstd;
  Out dx, dweight, dbias;

  TESSERA_OPERATION(BatchNormGrad, dy, x, weight, mean, rstd, dx, dweight, dbias)
  static double flops() { return 0; }
};

/// Without `mean` the rows are not centred, which makes this RMSNorm.
struct LayerNorm {
  double eps = 1e-5;
  In x;             ///< Rows [R, C].
  In weight, bias;  ///< Optional, A [C].
  Out y;
  Out mean, rstd;  ///< A [R].

  TESSERA_OPERATION(LayerNorm, eps, x, weight, bias, y, mean, rstd)
  static double flops() { return 0; }
  std::string label() const { return mean.defined() ? "LayerNorm" : "RMSNorm"; }
};

struct LayerNormGrad {
  In dy, x;
  In weight;      ///< Optional.
  In mean, rstd;  ///< RMSNorm has no mean.
  Out dx;
  Out dweight, dbias;  ///< Optional, A [C].

  TESSERA_OPERATION(LayerNormGrad, dy, x, weight, mean, rstd, dx, dweight, dbias)
  static double flops() { return 0; }
  std::string label() const { return mean.defined() ? "LayerNormGrad" : "RMSNormGrad"; }
};

/// A row of -inf gives NaN, or zeros under `zero_masked_rows`.
struct Softmax {
  bool log = false;
  bool zero_masked_rows = false;
  In x;   ///< Rows [R, C].
  Out y;  ///< Rows, T or A.

  TESSERA_OPERATION(Softmax, log, zero_masked_rows, x, y)
  static double flops() { return 0; }
};

/// All three operands are rows of one type.
struct SoftmaxGrad {
  bool log = false;
  In dy, y;
  Out dx;

  TESSERA_OPERATION(SoftmaxGrad, log, dy, y, dx)
  static double flops() { return 0; }
};

struct CrossEntropyRule {
  enum class Reduction : uint8_t { none, mean, sum };

  Reduction reduction = Reduction::mean;
  int64_t ignore_index = -100;
  double label_smoothing = 0;

  TESSERA_FIELDS(reduction, ignore_index, label_smoothing)
};

/// A bad label is reported as "cross_entropy: label", and ignored.
struct CrossEntropy {
  CrossEntropyRule rule;
  In logits;      ///< Rows [R, C].
  In labels;      ///< Dense i64 [R].
  Out loss;       ///< A, [R] or a scalar.
  Out logsumexp;  ///< A [R, 2]: the top logit, and the rest.
  Out count;      ///< A scalar of type A: the number of rows that are not ignored.

  TESSERA_OPERATION(CrossEntropy, rule, logits, labels, loss, logsumexp, count)
  static double flops() { return 0; }
};

struct CrossEntropyGrad {
  CrossEntropyRule rule;
  In dloss;  ///< Dense A.
  ReusableIn logits;
  In labels, logsumexp, count;
  ReusingOut dlogits;  ///< Rows. Ignored rows get zeros.

  TESSERA_OPERATION(CrossEntropyGrad, rule, dloss, logits, labels, logsumexp, count, dlogits)
  static double flops() { return 0; }
};

/// Rotates pairs of features. The operands are [..., D], with D even and a last stride of 1. Their other strides are
/// free.
struct Rotate {
  bool interleaved = false;  ///< Pair i is features 2i and 2i + 1, instead of i and i + D / 2.
  bool inverse = false;      ///< Negates the sines, which gives the gradient.
  In x;
  In table;  ///< A: the pairs' cosines, and then their sines.
  Out y;

  TESSERA_OPERATION(Rotate, interleaved, inverse, x, table, y)
  static double flops() { return 0; }
};

struct AttentionRule {
  double scale = 1;
  bool causal = false;       ///< A query sees no key after its own.
  double dropout_scale = 1;  ///< Multiplies the weights that dropout keeps.
  int64_t query_offset = 0;  ///< Query i's own key is i + query_offset. It is 0 or S - L.

  TESSERA_FIELDS(scale, causal, dropout_scale, query_offset)
};

/// G divides H, and each head of k and v serves H / G consecutive heads of q. The last stride of q, k and v is 1, and
/// their other strides are free.
struct AttentionInputs {
  In q;     ///< [B, H, L, D].
  In k;     ///< [B, G, S, D].
  In v;     ///< [B, G, S, E].
  In mask;  ///< Optional, [B, H, L, S], added to the scores. On a GPU it holds only 0 and -inf.
  In kept;  ///< Optional, rows [B, H, L, S]: 0 where dropout clears a weight, and 1 elsewhere.
  /// Optional, rows i64 [B, S]. A document starts at each 0, and a query sees only the document of its own key.
  In positions;

  TESSERA_FIELDS(q, k, v, mask, kept, positions)
  double forward_flops() const;
};

/// A query that sees no key gives zeros, with a logsumexp of 0. Neither pass holds all L S scores at once.
struct Attention {
  AttentionRule rule;
  AttentionInputs in;
  Out out;        ///< [B, H, L, E], with strides like those of q.
  Out logsumexp;  ///< Rows A [B, H, L].

  TESSERA_OPERATION(Attention, rule, in, out, logsumexp)
  double flops() const { return in.forward_flops(); }
};

/// The gradients have a last stride of 1, and their other strides are free.
struct AttentionGrad {
  AttentionRule rule;
  In dout;
  AttentionInputs in;
  In out, logsumexp;
  Out dq, dk, dv;

  TESSERA_OPERATION(AttentionGrad, rule, dout, in, out, logsumexp, dq, dk, dv)
  double flops() const { return 2 * in.forward_flops(); }
};

/// A window is (top, left, flip): y[n, c, i, j] = x[n, c, top + i, left + (flip ? w - 1 - j : j)]. Outside x it reads
/// `fill`, or reflects about the edge pixel.
struct Crop {
  bool reflect = false;
  double fill = 0;
  In x;        ///< [N, C, H, W], of any dtype and strides.
  In windows;  ///< Rows i64 [N, 3].
  Out y;       ///< [N, C, h, w], of x's dtype and any strides.

  TESSERA_OPERATION(Crop, reflect, fill, x, windows, y)
  static double flops() { return 0; }
};

/// Equals PyTorch's `interpolate` with align_corners off and antialias on (PIL's filters); nearest is its
/// "nearest-exact".
struct Resize {
  enum class Filter : uint8_t { nearest, bilinear, bicubic };

  Filter filter = Filter::bilinear;
  In x;   ///< [N, C, H, W], of any dtype and strides.
  Out y;  ///< [N, C, h, w], floating, with any strides.

  TESSERA_OPERATION(Resize, filter, x, y)
  static double flops() { return 0; }
};

/// The sum of squares of each array. For f32 and narrower, a sum is finite exactly when every element is.
struct SquaredNorms {
  ArrayList<Access::in> arrays;  ///< Dense, each of any floating dtype and possibly empty.
  Out out;                       ///< Dense f64, with an element for each array.

  TESSERA_OPERATION(SquaredNorms, arrays, out)
  static double flops() { return 0; }
};

/// One parameter in an optimizer's update. The gradient, the weight and the moments are rows of one size and of one
/// type, f32 or f64, which may differ between parameters.
struct ParameterUpdate {
  In gradient;
  In multiplier;  ///< An optional f64 scalar, by which the gradient is multiplied first.
  InOut weight;
  /// Optional, 16-bit rows that get the new weight. On a GPU it may also be a channels-last filter [O, C, KH, KW], in
  /// 16 or 32 bits.
  InOut copy;
  InOut first_moment;   ///< Adam's exp_avg, or SGD's velocity, which is absent without momentum.
  InOut second_moment;  ///< Adam's exp_avg_sq.
  InOut step;           ///< Adam's count, an i64 scalar that is advanced first.

  TESSERA_FIELDS(gradient, multiplier, weight, copy, first_moment, second_moment, step)
};

/// The operands of an update, which handles many parameters in one launch.
struct UpdateOperands {
  In lr;    ///< An f64 scalar.
  In skip;  ///< An optional boolean scalar. When it is true, nothing changes.
  std::vector<ParameterUpdate> parameters;

  TESSERA_FIELDS(lr, skip, parameters)
};

struct SgdRule {
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;

  TESSERA_FIELDS(momentum, weight_decay, nesterov)
};

struct SgdUpdate {
  SgdRule rule;
  UpdateOperands operands;

  TESSERA_OPERATION(SgdUpdate, rule, operands)
  static double flops() { return 0; }
};

struct AdamRule {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled = false;  ///< AdamW's decay.
  /// With a value c > 0, step t uses max(beta2, 1 - t^-c) in place of beta2, in the bias correction too.
  double beta2_growth = 0;

  TESSERA_FIELDS(beta1, beta2, eps, weight_decay, decoupled, beta2_growth)
};

struct AdamUpdate {
  AdamRule rule;
  UpdateOperands operands;

  TESSERA_OPERATION(AdamUpdate, rule, operands)
  static double flops() { return 0; }
};

}  // namespace tessera::detail::op

// The library does not link if an operation is missing here, or if a backend has no `run` for one that is here.
// clang-format off
#define TESSERA_KERNEL_OPS(X)                                                               \
  X(Map) X(FusedMap) X(Reduce) X(FillRandom) X(Transfer) X(TopK) X(Gather) X(ScatterAdd)    \
  X(Arange) X(Matmul) X(Conv2d) X(Conv2dInputGrad) X(Conv2dWeightGrad) X(Pool2d)            \
  X(Pool2dGrad) X(BatchNorm) X(BatchNormGrad) X(LayerNorm) X(LayerNormGrad) X(Softmax)      \
  X(SoftmaxGrad) X(CrossEntropy) X(CrossEntropyGrad) X(Attention) X(AttentionGrad) X(Crop)  \
  X(Resize) X(Rotate) X(SquaredNorms) X(SgdUpdate) X(AdamUpdate)
// clang-format on
