#pragma once

#include <cmath>

// Lets g++ vectorise loops that call these functions, through glibc's libmvec (within 4 ulp). glibc declares the same
// only under -ffast-math, which would also give up NaN and infinity.
#if defined(TESSERA_HAS_LIBMVEC) && !defined(__clang__)
#define TESSERA_VECTOR_FUNCTION(name)                                   \
  extern "C" [[gnu::simd("notinbranch")]] double name(double) noexcept; \
  extern "C" [[gnu::simd("notinbranch")]] float name##f(float) noexcept;
// exp2, log2 and log10 are left out, because programs count on their being exact at whole powers.
TESSERA_VECTOR_FUNCTION(acos)
TESSERA_VECTOR_FUNCTION(acosh)
TESSERA_VECTOR_FUNCTION(asin)
TESSERA_VECTOR_FUNCTION(asinh)
TESSERA_VECTOR_FUNCTION(atan)
TESSERA_VECTOR_FUNCTION(atanh)
TESSERA_VECTOR_FUNCTION(cos)
TESSERA_VECTOR_FUNCTION(cosh)
TESSERA_VECTOR_FUNCTION(erf)
TESSERA_VECTOR_FUNCTION(erfc)
TESSERA_VECTOR_FUNCTION(exp)
TESSERA_VECTOR_FUNCTION(expm1)
TESSERA_VECTOR_FUNCTION(log)
TESSERA_VECTOR_FUNCTION(log1p)
TESSERA_VECTOR_FUNCTION(sin)
TESSERA_VECTOR_FUNCTION(sinh)
TESSERA_VECTOR_FUNCTION(tan)
TESSERA_VECTOR_FUNCTION(tanh)
#undef TESSERA_VECTOR_FUNCTION
extern "C" [[gnu::simd("notinbranch")]] double atan2(double, double) noexcept;
extern "C" [[gnu::simd("notinbranch")]] float atan2f(float, float) noexcept;
extern "C" [[gnu::simd("notinbranch")]] double pow(double, double) noexcept;
extern "C" [[gnu::simd("notinbranch")]] float powf(float, float) noexcept;
#endif
