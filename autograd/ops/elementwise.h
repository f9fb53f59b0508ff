#pragma once

#include <optional>

#include "../tensor.h"

// Operands broadcast and promote as in PyTorch. They must be on one device, except for scalar tensors on the CPU.
namespace tessera {

Tensor operator-(const Tensor& x);
Tensor operator+(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator-(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator*(const TensorOrScalar& a, const TensorOrScalar& b);
/// Performs true division, so integer operands give f32.
Tensor operator/(const TensorOrScalar& a, const TensorOrScalar& b);
/// `floor_divide` and `remainder` round down, as Python does. Integer division by the number 0 throws, and by a tensor
/// element 0 gives 0.
Tensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor remainder(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent);
Tensor maximum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor minimum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor clamp(const Tensor& x, std::optional<Scalar> min, std::optional<Scalar> max = {});
Tensor lerp(const Tensor& start, const Tensor& end, double weight);
/// Selects `a` where the bool tensor `condition` is true, and `b` elsewhere.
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
Tensor logical_xor(const Tensor& a, const Tensor& b);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isposinf(const Tensor& x);
Tensor isneginf(const Tensor& x);
Tensor isfinite(const Tensor& x);
/// Returns whether each element's sign bit is set, as it is in -0.0.
Tensor signbit(const Tensor& x);
/// Returns whether |a - b| <= atol + rtol |b|. An infinity is close only to itself.
Tensor isclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8, bool equal_nan = false);
/// Returns whether each of `elements` occurs anywhere in `candidates`.
Tensor isin(const Tensor& elements, const Tensor& candidates);

/// Returns whether the shapes and all elements are equal. Like `allclose`, it synchronises with the device.
bool equal(const Tensor& a, const Tensor& b);
/// Returns whether |a - b| <= atol + rtol |b| for every element.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
/// Rounds half to even.
Tensor round(const Tensor& x);
Tensor square(const Tensor& x);
Tensor relu(const Tensor& x);

// These return f32 for integer inputs.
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
