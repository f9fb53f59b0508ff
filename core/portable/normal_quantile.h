#pragma once

#include <cmath>

#include "core/portable/host_device.h"

namespace tessera::detail {

/// Evaluates a polynomial given from its constant term upwards.
template <class... Rest>
TESSERA_HOST_DEVICE double polynomial([[maybe_unused]] double x, double constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return constant + x * polynomial(x, rest...);
  }
}

// The inverse of the standard normal distribution function for 0 < p < 1, to about 16 digits (Wichura, 1988,
// algorithm AS 241). The central part covers 85% of all arguments, and needs no logarithm and no branch.

TESSERA_HOST_DEVICE bool is_central_probability(double p) { return std::fabs(p - 0.5) <= 0.425; }

TESSERA_HOST_DEVICE double central_normal_quantile(double p) {
  const double centred = p - 0.5;
  const double r = 0.180625 - centred * centred;
  return centred *
         polynomial(r, 3.3871328727963666080e+0, 1.3314166789178437745e+2, 1.9715909503065514427e+3,
                    1.3731693765509461125e+4, 4.5921953931549871457e+4, 6.7265770927008700853e+4,
                    3.3430575583588128105e+4, 2.5090809287301226727e+3) /
         polynomial(r, 1.0, 4.2313330701600911252e+1, 6.8718700749205790830e+2, 5.3941960214247511077e+3,
                    2.1213794301586595867e+4, 3.9307895800092710610e+4, 2.8729085735721942674e+4,
                    5.2264952788528545610e+3);
}

TESSERA_HOST_DEVICE double tail_normal_quantile(double p) {
  const double depth = std::sqrt(-std::log(p < 1 - p ? p : 1 - p));
  double distance = 0;
  if (depth <= 5) {
    const double r = depth - 1.6;
    distance = polynomial(r, 1.42343711074968357734e+0, 4.63033784615654529590e+0, 5.76949722146069140550e+0,
                          3.64784832476320460504e+0, 1.27045825245236838258e+0, 2.41780725177450611770e-1,
                          2.27238449892691845833e-2, 7.74545014278341407640e-4) /
               polynomial(r, 1.0, 2.05319162663775882187e+0, 1.67638483018380384940e+0, 6.89767334985100004550e-1,
                          1.48103976427480074590e-1, 1.51986665636164571966e-2, 5.47593808499534494600e-4,
                          1.05075007164441684324e-9);
  } else {
    const double r = depth - 5;
    distance = polynomial(r, 6.65790464350110377720e+0, 5.46378491116411436990e+0, 1.78482653991729133580e+0,
                          2.96560571828504891230e-1, 2.65321895265761230930e-2, 1.24266094738807843860e-3,
                          2.71155556874348757815e-5, 2.01033439929228813265e-7) /
               polynomial(r, 1.0, 5.99832206555887937690e-1, 1.36929880922735805310e-1, 1.48753612908506148525e-2,
                          7.86869131145613259100e-4, 1.84631831751005468180e-5, 1.42151175831644588870e-7,
                          2.04426310338993978564e-15);
  }
  return std::copysign(distance, p - 0.5);
}

TESSERA_HOST_DEVICE double normal_quantile(double p) {
  return is_central_probability(p) ? central_normal_quantile(p) : tail_normal_quantile(p);
}

}  // namespace tessera::detail
