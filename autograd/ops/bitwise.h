#pragma once

#include "../tensor.h"

// Operands are integers or bool, and broadcast and promote as in elementwise.h. On bool these are the logical
// operations, so `(x > 0) & ~done` combines masks.
namespace tessera {

Tensor bitwise_and(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor bitwise_or(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor bitwise_xor(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor bitwise_not(const Tensor& x);
/// A count that is negative, or at least the width, shifts all bits out. A right shift keeps the sign.
Tensor bitwise_left_shift(const TensorOrScalar& a, const TensorOrScalar& count);
Tensor bitwise_right_shift(const TensorOrScalar& a, const TensorOrScalar& count);

Tensor operator&(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator|(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator^(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor operator~(const Tensor& x);

// These modify `target` in place, and return it.
Tensor operator&=(const Tensor& target, const TensorOrScalar& other);
Tensor operator|=(const Tensor& target, const TensorOrScalar& other);
Tensor operator^=(const Tensor& target, const TensorOrScalar& other);

}  // namespace tessera
