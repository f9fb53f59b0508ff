#pragma once

#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/dispatch/launch.h"
#include "core/ops/ops.h"
#include "tests/support/test.h"

// Runs one launch on a device, and again on the CPU in f64, whose kernels are tested against PyTorch.
namespace tessera::test {

using detail::Array;

/// Row-major on the CPU, uniform in [low, high).
inline Array random_array(const Shape& shape, DType dtype, double low = -1, double high = 1) {
  static std::mt19937 engine(7);  // NOLINT(cert-msc51-cpp): runs are meant to repeat.
  std::uniform_real_distribution<double> uniform(low, high);
  const Array values = Array::empty(shape, DType::f64, Device::cpu());
  for (int64_t i = 0; i < values.numel(); ++i) values.data<double>()[i] = uniform(engine);
  return detail::cast(values, dtype);
}

inline std::vector<double> values_of(const Array& array) {
  std::vector<double> values(array.numel());
  detail::read_into(values.data(), DType::f64, array);
  return values;
}

/// The same view of a copy of the whole storage, so that strides and alignment carry over.
inline Array copy_view(const Array& array, Device device, DType dtype) {
  if (!array.defined()) return {};
  const auto count = static_cast<int64_t>(array.storage()->bytes() / element_size(array.dtype()));
  const Array copy = Array::empty({count}, dtype, device);
  detail::copy_into(copy, array.as_strided({count}, {1}, 0));
  return copy.as_strided(array.shape(), array.strides(), array.offset());
}

/// A few roundings to the dtype. For f32 that is well below TF32's 2^-11.
inline double tolerance_for(DType dtype) {
  if (dtype == DType::f64) return 1e-12;
  if (dtype == DType::f32) return 5e-5;
  return dtype == DType::f16 ? 2e-3 : 1.6e-2;
}

/// |actual - expected| / |expected|, in the Euclidean norm.
inline double distance(const Array& actual, const Array& expected) {
  const std::vector<double> found = values_of(actual);
  const std::vector<double> wanted = values_of(expected);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    error += (found[i] - wanted[i]) * (found[i] - wanted[i]);
    size += wanted[i] * wanted[i];
  }
  return std::sqrt(error / size);
}

/// The first input, whose dtype is the operation's.
inline Array leading_input(const detail::Op& op) {
  Array first;
  op.for_each_input([&](const Array& input) { first = first.defined() ? first : input; });
  return first;
}

/// The operands of `op` are on the CPU and are left as they are.
inline void require_as_on_cpu(const detail::Op& op, const std::function<void(const detail::Op&)>& run_on_device) {
  const auto copy_to = [&](Device target, bool widen) {
    detail::Op copy = op;
    copy.edit_operands([&](Array& array, detail::Access /*access*/) {
      array = copy_view(array, target, widen ? DType::f64 : array.dtype());
    });
    return copy;
  };
  const detail::Op expected = copy_to(Device::cpu(), true);
  const detail::Op actual = copy_to(device(), false);
  detail::launch(expected);
  run_on_device(actual);
  actual.zip_operands(expected, [&](const Array& found, const Array& wanted, detail::Access access) {
    if (!is_output(access) || !found.defined()) return;
    INFO("the output of shape " << found.shape());
    REQUIRE(distance(found, wanted) < tolerance_for(leading_input(op).dtype()));
  });
}

inline void require_as_on_cpu(const detail::Op& op) {
  require_as_on_cpu(op, [](const detail::Op& copy) { detail::launch(copy); });
}

}  // namespace tessera::test
