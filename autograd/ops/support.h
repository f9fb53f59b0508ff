#pragma once

#include <initializer_list>
#include <string_view>

#include "autograd/engine/tape.h"
#include "autograd/ops/elementwise.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/errors/require.h"
#include "core/ops/ops.h"

// What the operations' sources share: argument checks and dtype rules.
namespace tessera::detail {

/// The tensor's array, which must be floating.
const Array& floating_array(std::string_view op, const Tensor& tensor);
/// The tensor's array as i64; it must be i64 or i32.
Array index_array(std::string_view op, const Tensor& tensor);
/// Like `wrap_dim`, but refuses a scalar.
int existing_dim(std::string_view op, int64_t dim, const Tensor& tensor);
/// The dimensions as numbers from 0, in the given order. None may be named twice, and an empty list stays empty.
std::vector<int64_t> distinct_dims(std::string_view op, const Dims& dims, const Tensor& tensor);
/// Ignores undefined tensors.
void require_same_device(std::string_view op, std::initializer_list<Tensor> tensors);

/// The dtype that a product of the tensors runs in: autocast's, or else the floating one that they must all have.
DType product_type(std::string_view op, std::initializer_list<Tensor> tensors);
/// f32 for a 16-bit dtype under autocast, for operations whose results need the range.
DType wide_under_autocast(DType dtype);

/// The operands of an elementwise operation, and the tensors that they came from (undefined for numbers).
struct Operands {
  std::vector<Tensor> tensors;
  Operand a, b, c;  ///< On one device, and named as in core/ops/elementwise_table.h.
  DType dtype;      ///< By PyTorch's promotion rules.
};
/// Checks that the arguments broadcast and share a device. The first `untyped` ones do not affect the dtype.
Operands prepare_operands(std::string_view op, std::initializer_list<const TensorOrScalar*> arguments,
                          size_t untyped = 0);

/// Refuses a bound that would give every element a value that an integer dtype cannot hold.
void check_clamp_bounds(std::string_view op, DType dtype, std::optional<Scalar> min, std::optional<Scalar> max);

/// A scalar as a tensor of one element, for operations that need a dimension.
inline Tensor at_least_1d(const Tensor& tensor) { return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor; }

/// The sizes before the last two.
Shape batch_of(const Tensor& matrices);
Shape with_matrix(Shape batch, int64_t rows, int64_t columns);

/// `x` with dimension `dim` last and the rest as rows, in row-major order.
Array rows_along(const Array& x, int dim);
/// Undoes `rows_along` for an array of `shape`, as a view.
Array from_rows(const Array& rows, const Shape& shape, int dim);

/// Softmax in which a row of -inf gives zeros.
Tensor masked_softmax(const Tensor& scores);

/// Fills a row-major array, whose dimension 0 is the batch, with a per-sample draw. If it `ends_in_features`, its last
/// dimension is not taken for the tokens that context parallelism splits.
void fill_per_sample(const Array& out, op::Random how, bool is_weight = false, bool ends_in_features = false);
/// Such a draw of 0 with probability `p`, and otherwise 1. `tensor_rank` is that of its ActivationSharding.
void fill_dropout_mask(const Array& kept, double p, std::optional<int> tensor_rank, bool is_weight = false);

}  // namespace tessera::detail
