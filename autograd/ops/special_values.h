#pragma once

#include "../tensor.h"

namespace tessera {

/// Returns `a * log(b)`, but 0 where `a` is 0 and `b` is not NaN. The gradients are finite there too.
Tensor xlogy(const TensorOrScalar& a, const TensorOrScalar& b);

}  // namespace tessera
