#pragma once

#include <optional>

#include "../tensor.h"

// Operands broadcast and promote as in PyTorch. They share a device, though a CPU scalar tensor may join any.
namespace tessera {

Tensor operator-(const Tensor& x);
Tensor operator+(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator-(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator*(const TensorOrScalar& a, const TensorOrScalar& b);
/// True division: integers give f32.
Tensor operator/(const TensorOrScalar& a, const TensorOrScalar& b);
/// These round down, as Python does. An integer divisor of 0 is an error as a number, and gives 0 as an element.
Tensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor remainder(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent);
Tensor maximum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor minimum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor clamp(const Tensor& x, std::optional<Scalar> min, std::optional<Scalar> max = {});
Tensor lerp(const Tensor& start, const Tensor& end, double weight);
/// `condition` is bool.
Tensor where(const Tensor& condition, const TensorOrScalar& a, const TensorOrScalar& b);

Tensor operator==(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator!=(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator<(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator<=(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator>(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator>=(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor logical_not(const Tensor& x);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isfinite(const Tensor& x);

/// Whether the shapes and all elements are equal. Like `allclose`, it waits for the device.
bool equal(const Tensor& a, const Tensor& b);
/// Whether |a - b| <= atol + rtol |b| everywhere.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
/// Halves go to the even neighbour.
Tensor round(const Tensor& x);
Tensor square(const Tensor& x);
Tensor relu(const Tensor& x);

// These give f32 for integers.
Tensor reciprocal(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);

enum class GeluForm : uint8_t { erf, tanh };
Tensor gelu(const Tensor& x, GeluForm form = GeluForm::erf);

}  // namespace tessera
