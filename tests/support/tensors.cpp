#include "tests/support/tensors.h"

#include <cmath>
#include <limits>
#include <string>

#include "core/errors/fail.h"

namespace tessera::test {

using detail::text;

namespace {

Tolerance default_tolerance(DType dtype) {
  switch (dtype) {
    case DType::f64:
      return {1e-7, 1e-7};
    case DType::f32:
      return {1.3e-6, 1e-5};
    case DType::f16:
      return {1e-3, 1e-5};
    case DType::bf16:
      return {1.6e-2, 1e-5};
    default:
      return {0, 0};
  }
}

Shape position_of(int64_t index, const Shape& shape) {
  Shape position = shape;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    position[dim] = index % shape[dim];
    index /= shape[dim];
  }
  return position;
}

/// How far past its allowance a difference is; not positive for a match.
double excess(double actual, double expected, double rtol, double atol) {
  if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return 0;
  if (!std::isfinite(actual) || !std::isfinite(expected)) return std::numeric_limits<double>::infinity();
  return std::abs(actual - expected) - (atol + rtol * std::abs(expected));
}

}  // namespace

std::string mismatch(const Tensor& tensor, const std::vector<double>& expected, const Tolerance& given) {
  const std::vector<double> actual = tensor.to_vector<double>();
  if (actual.size() != expected.size())
    return text("shape is {}; expected {} elements", tensor.shape(), expected.size());
  const Tolerance tolerance = given.rtol || given.atol ? given : default_tolerance(tensor.dtype());
  const double rtol = tolerance.rtol.value_or(0);
  const double atol = tolerance.atol.value_or(0);

  size_t wrong = 0;
  size_t worst = 0;
  double worst_excess = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    const double over = excess(actual[index], expected[index], rtol, atol);
    if (over > 0) ++wrong;
    if (over > worst_excess) {
      worst_excess = over;
      worst = index;
    }
  }
  if (wrong == 0) return {};
  return text(
      "{} of the elements of {} {} on {} are not within rtol {}, atol {}\nworst at {}: {}, expected {} (off by {:.3g})",
      wrong, tensor.dtype(), tensor.shape(), tensor.device(), rtol, atol, position_of(worst, tensor.shape()),
      actual[worst], expected[worst], actual[worst] - expected[worst]);
}

std::string mismatch(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance) {
  if (actual.shape() != expected.shape()) return text("shape is {}; expected {}", actual.shape(), expected.shape());
  return mismatch(actual, expected.to_vector<double>(), tolerance);
}

void require_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance,
                   std::source_location where) {
  require_no_problem(mismatch(actual, expected, tolerance), {where.file_name(), where.line()});
}

void require_close(const Tensor& actual, const std::vector<double>& expected, const Tolerance& tolerance,
                   std::source_location where) {
  require_no_problem(mismatch(actual, expected, tolerance), {where.file_name(), where.line()});
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) detail::fail("relative_error: {}", mismatch(actual, expected, {}));
  const std::vector<double> values = actual.to_vector<double>();
  const std::vector<double> reference = expected.to_vector<double>();
  double difference = 0;
  double norm = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    difference += (values[index] - reference[index]) * (values[index] - reference[index]);
    norm += reference[index] * reference[index];
  }
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

}  // namespace tessera::test
