#include "nn/init.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "autograd/engine/saved.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/parameter/leaf.h"
#include "autograd/parameter/shard.h"
#include "core/cpu/baseline/eigenvectors.h"
#include "core/dispatch/context.h"
#include "core/errors/require.h"

namespace tessera::nn::init {

using namespace detail;

namespace {

using Distribution = op::Random::Distribution;

TensorImpl& fillable(std::string_view op, const Tensor& tensor) {
  TensorImpl& impl = impl_of(tensor, op);
  if (!is_floating_point(tensor.dtype()) || impl.value.is_broadcast()) {
    fail("{}: the {} tensor is {}; it must be floating, and not expanded", op, tensor.shape(), tensor.dtype());
  }
  if (shard_of(impl) != nullptr) {
    fail("{}: '{}' is already sharded across ranks; initialise it before parallelize", op,
         path_of(impl.leaf->scope.get()));
  }
  if (!impl.unfilled) note_edit(TensorAccess::pointer(tensor));
  return impl;
}

Tensor draw_into(std::string_view op, const Tensor& tensor, op::Random how) {
  TensorImpl& impl = fillable(op, tensor);
  how.key = draw_key([] { return next_key(default_generator()); });
  initialize(impl, how);
  return tensor;
}

Shape weight_shape(std::string_view op, const Tensor& tensor) {
  if (fillable(op, tensor).value.rank() < 2) fail("{}: shape {} must have at least two dimensions", op, tensor.shape());
  return tensor.shape();
}

double fan(std::string_view op, const Tensor& tensor, FanMode mode) {
  const Shape shape = weight_shape(op, tensor);
  const int64_t window = Shape(shape.begin() + 2, shape.end()).numel();
  return static_cast<double>(std::max<int64_t>(shape[mode == FanMode::fan_in ? 1 : 0] * window, 1));
}

double xavier_stddev(std::string_view op, const Tensor& tensor, double gain) {
  return require_non_negative(op, "gain", gain) *
         std::sqrt(2 / (fan(op, tensor, FanMode::fan_in) + fan(op, tensor, FanMode::fan_out)));
}

double kaiming_stddev(std::string_view op, const Tensor& tensor, double slope, FanMode mode) {
  return std::sqrt(2 / (1 + slope * slope) / fan(op, tensor, mode));
}

Tensor uniform_with_stddev(const Tensor& tensor, double stddev) {
  const double bound = std::numbers::sqrt3 * stddev;
  return uniform_(tensor, -bound, bound);
}

/// Gram-Schmidt, which gives the Q of a QR factorisation whose R has a positive diagonal. A second pass removes what
/// rounding left of the earlier rows.
void orthonormalize_rows(std::vector<double>& rows, size_t length) {
  for (double* row = rows.data(); row != rows.data() + rows.size(); row += length) {
    for (int pass = 0; pass < 2; ++pass) {
      for (const double* earlier = rows.data(); earlier != row; earlier += length) {
        const double overlap = std::inner_product(row, row + length, earlier, 0.0);
        for (size_t index = 0; index < length; ++index) row[index] -= overlap * earlier[index];
      }
    }
    const double norm = std::sqrt(std::inner_product(row, row + length, row, 0.0));
    for (size_t index = 0; index < length; ++index) row[index] /= norm;
  }
}

Shape filter_shape(std::string_view op, const Tensor& tensor) {
  const Shape shape = weight_shape(op, tensor);
  if (shape.size() != 4 || shape.numel() == 0) fail("{}: the weight is {}; it must be [out, in, KH, KW]", op, shape);
  return shape;
}

/// The mean of p p^T over every patch p, in f64.
Tensor patch_moments(const Tensor& images, Size2 kernel) {
  const Size2 places(images.size(2) - kernel.height + 1, images.size(3) - kernel.width + 1);
  Tensor sum;
  for (const Tensor& some : images.split(std::max<int64_t>(1, (1 << 18) / (places.height * places.width)))) {
    std::vector<Tensor> taps;
    for (int64_t row = 0; row < kernel.height; ++row) {
      for (int64_t column = 0; column < kernel.width; ++column) {
        taps.push_back(some.transpose(0, 1).narrow(2, row, places.height).narrow(3, column, places.width));
      }
    }
    const Tensor patches = stack(taps, 1).flatten(0, 1).flatten(1).to(DType::f64);
    sum = sum.defined() ? sum + matmul(patches, patches.t()) : matmul(patches, patches.t());
  }
  return sum / (images.size(0) * places.height * places.width);
}

}  // namespace

Tensor constant_(const Tensor& tensor, double value) {
  initialize(fillable("constant_", tensor), Scalar(value));
  return tensor;
}

Tensor zeros_(const Tensor& tensor) { return constant_(tensor, 0); }
Tensor ones_(const Tensor& tensor) { return constant_(tensor, 1); }

Tensor uniform_(const Tensor& tensor, double low, double high) {
  if (!(low <= high && std::isfinite(high - low))) fail("uniform_: [{}, {}) is not a finite range", low, high);
  return draw_into("uniform_", tensor, {.distribution = Distribution::uniform, .low = low, .high = high});
}

Tensor normal_(const Tensor& tensor, double mean, double stddev) {
  require_non_negative("normal_", "stddev", stddev);
  return draw_into("normal_", tensor, {.distribution = Distribution::normal, .mean = mean, .stddev = stddev});
}

Tensor trunc_normal_(const Tensor& tensor, double mean, double stddev, double low, double high) {
  require_positive("trunc_normal_", "stddev", stddev);
  if (!(low < high)) fail("trunc_normal_: [{}, {}] is empty; low must be below high", low, high);
  return draw_into(
      "trunc_normal_", tensor,
      {.distribution = Distribution::truncated_normal, .low = low, .high = high, .mean = mean, .stddev = stddev});
}

Tensor xavier_uniform_(const Tensor& tensor, double gain) {
  return uniform_with_stddev(tensor, xavier_stddev("xavier_uniform_", tensor, gain));
}

Tensor xavier_normal_(const Tensor& tensor, double gain) {
  return normal_(tensor, 0, xavier_stddev("xavier_normal_", tensor, gain));
}

Tensor kaiming_uniform_(const Tensor& tensor, double negative_slope, FanMode mode) {
  return uniform_with_stddev(tensor, kaiming_stddev("kaiming_uniform_", tensor, negative_slope, mode));
}

Tensor kaiming_normal_(const Tensor& tensor, double negative_slope, FanMode mode) {
  return normal_(tensor, 0, kaiming_stddev("kaiming_normal_", tensor, negative_slope, mode));
}

Tensor orthogonal_(const Tensor& tensor, double gain) {
  const Shape shape = weight_shape("orthogonal_", tensor);
  if (shape.numel() == 0) return tensor;
  const int64_t rows = shape[0];
  const int64_t columns = shape.numel() / rows;
  const Shape wide{std::min(rows, columns), std::max(rows, columns)};
  std::vector<double> values = randn(wide, {.dtype = DType::f64}).to_vector<double>();
  orthonormalize_rows(values, static_cast<size_t>(wide[1]));
  for (double& value : values) value *= gain;
  const Tensor matrix = from_vector(values, wide);
  load_value(impl_of(tensor), array_of((rows > columns ? matrix.t() : matrix).reshape(shape)));
  return tensor;
}

Tensor dirac_(const Tensor& tensor, bool keep_rest) {
  const Shape shape = filter_shape("dirac_", tensor);
  if (tensor.device().is_meta()) return tensor;
  const int64_t passed = std::min(shape[0], shape[1]);
  const Tensor values =
      keep_rest ? wrap(full_precision_value(impl_of(tensor))).clone() : zeros(shape, tensor.options());
  values.narrow(0, 0, passed)
      .zero_()
      .narrow(1, 0, passed)
      .select(3, shape[3] / 2)
      .select(2, shape[2] / 2)
      .copy_(eye(passed));
  load_value(impl_of(tensor), array_of(values));
  return tensor;
}

Tensor whitening_(const Tensor& tensor, const Tensor& images, double eps) {
  constexpr int64_t largest_patch = 1024;
  const Shape shape = filter_shape("whitening_", tensor);
  const int64_t size = shape.numel() / shape[0];
  require_positive("whitening_", "eps", eps);
  if (size > largest_patch || (shape[0] != size && shape[0] != 2 * size)) {
    fail("whitening_: weight {} has patches of {} values; they may have {}, and need as many filters or twice as many",
         shape, size, largest_patch);
  }
  const Shape given = array_of(images, "whitening_").shape();
  if (given.size() != 4 || given[0] == 0 || given[1] != shape[1] || given[2] < shape[2] || given[3] < shape[3]) {
    fail("whitening_: images {} hold no patch for weight {}; they must be [N, {}, H, W]", given, shape, shape[1]);
  }
  const AutocastGuard exactly(std::nullopt);
  const Tensor moments = patch_moments(images.detach(), {shape[2], shape[3]});
  std::vector<double> filters;
  for (const Eigenpair& pair : symmetric_eigenpairs(moments.to_vector<double>(), size)) {
    for (const double element : pair.vector) filters.push_back(element / std::sqrt(pair.value + eps));
  }
  const Tensor positive = from_vector(filters, {size, size});
  load_value(impl_of(tensor), array_of((shape[0] == size ? positive : cat({positive, -positive})).reshape(shape)));
  return tensor;
}

}  // namespace tessera::nn::init
