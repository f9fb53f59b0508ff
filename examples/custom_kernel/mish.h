#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define ON_BOTH __host__ __device__
#else
#define ON_BOTH
#endif

/// x tanh(softplus(x)), or with `grad` the gradient of that.
ON_BOTH inline float mish_at(const float* x, const float* grad, int64_t i) {
  const float gate = tanhf(log1pf(expf(x[i])));
  if (grad == nullptr) return x[i] * gate;
  return grad[i] * (gate + x[i] * (1 - gate * gate) / (1 + expf(-x[i])));
}

void launch_mish(const float* x, const float* grad, float* out, int64_t count, void* stream);
