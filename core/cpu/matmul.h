#pragma once

#include "core/cpu/gemm.h"

namespace tessera::detail::cpu {

/// Runs the products on all threads, with the fastest kernel available. One stride of each matrix is 1.
template <class T>
void multiply(const Products<T>& products);

}  // namespace tessera::detail::cpu
