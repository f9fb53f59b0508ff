#pragma once

#include "core/cuda/kernels/team.cuh"

namespace tessera::detail::cuda {

/// The exponentials of a row add up to exp(top) * sum.
template <class A>
struct Exponentials {
  A top;
  A sum;
};

template <class T, int Width, class A = Wide<T>>
__device__ __forceinline__ Exponentials<A> sum_exponentials(const Team<Width>& team, const T* x) {
  A top = identity_of<Fn::maximum, A>();
  team.for_each_value(x, [&](A value) { top = combined<Fn::maximum>(top, value); });
  top = team.max(top);
  A sum = 0;
  team.for_each_value(x, [&](A value) { sum += math::exp(value - top); });
  return {top, team.sum(sum)};
}

}  // namespace tessera::detail::cuda
