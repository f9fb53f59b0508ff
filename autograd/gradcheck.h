#pragma once

#include <functional>
#include <vector>

#include "tensor.h"

namespace tessera {

struct GradcheckOptions {
  double eps = 1e-6;
  double atol = 1e-5;
  double rtol = 1e-3;
};

/// Compares the whole Jacobian from backward with central differences, for each input that requires gradients; those
/// must be f64, and keep their strides. Throws an Error that names the first entry to differ. Every call of `function`
/// gets the same random numbers, and the inputs are left as they were.
void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
               const GradcheckOptions& options = {});

}  // namespace tessera
