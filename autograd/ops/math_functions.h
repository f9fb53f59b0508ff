#pragma once

#include <optional>

#include "../tensor.h"

// The rest of the mathematical library, element by element. Operands broadcast and promote as in elementwise.h.
namespace tessera {

// These return f32 for integer inputs, and NaN outside their domains.
Tensor tan(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor atan(const Tensor& x);
/// Returns the angle of the point (x, y), from -pi to pi.
Tensor atan2(const TensorOrScalar& y, const TensorOrScalar& x);
Tensor hypot(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor deg2rad(const Tensor& x);
Tensor rad2deg(const Tensor& x);
Tensor sinh(const Tensor& x);
Tensor cosh(const Tensor& x);
Tensor asinh(const Tensor& x);
Tensor acosh(const Tensor& x);
Tensor atanh(const Tensor& x);
Tensor exp2(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor log10(const Tensor& x);
/// Computes log(exp(a) + exp(b)) without overflow.
Tensor logaddexp(const TensorOrScalar& a, const TensorOrScalar& b);
/// The inverse of `sigmoid`. With `eps`, it first clamps `x` to [eps, 1 - eps].
Tensor logit(const Tensor& x, std::optional<double> eps = {});
Tensor erfc(const Tensor& x);
Tensor erfinv(const Tensor& x);
/// Returns the logarithm of the gamma function's magnitude. `digamma` is its derivative.
Tensor lgamma(const Tensor& x);
Tensor digamma(const Tensor& x);
Tensor copysign(const TensorOrScalar& magnitude, const TensorOrScalar& sign);

/// `trunc` rounds towards zero, and `frac` returns what that removes.
Tensor trunc(const Tensor& x);
Tensor frac(const Tensor& x);
/// Rounds half to even at a decimal place. A negative `decimals` rounds to tens, hundreds and so on.
Tensor round(const Tensor& x, int64_t decimals);

enum class RoundingMode : uint8_t { trunc, floor };
/// Divides, and rounds towards zero or down. Integers stay integers, and division by 0 is as in `floor_divide`.
Tensor div(const TensorOrScalar& a, const TensorOrScalar& b, RoundingMode rounding_mode);
/// Returns the remainder of truncating division, which has the sign of `a`.
Tensor fmod(const TensorOrScalar& a, const TensorOrScalar& b);

/// Like `maximum` and `minimum`, but a NaN loses to any number.
Tensor fmax(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor fmin(const TensorOrScalar& a, const TensorOrScalar& b);

/// Computes x + value a b.
Tensor addcmul(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value = 1);
/// Computes x + value a / b.
Tensor addcdiv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value = 1);
/// Computes start + weight (end - start), with a weight for each element.
Tensor lerp(const Tensor& start, const Tensor& end, const Tensor& weight);

}  // namespace tessera
