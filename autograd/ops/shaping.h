#pragma once

#include "../tensor.h"

namespace tessera {

// These return `x`, or a view with added dimensions of size 1. A vector [N] becomes [1, N], and then [1, N, 1].
Tensor atleast_1d(const Tensor& x);
Tensor atleast_2d(const Tensor& x);
Tensor atleast_3d(const Tensor& x);

}  // namespace tessera
