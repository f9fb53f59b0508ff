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

/// Checks the Jacobian from backward against central differences, for each input that requires gradients. Those inputs
/// must be f64, and their strides are preserved. Throws an Error that names the first mismatch. Every call of
/// `function` gets the same random numbers, and the inputs are left unchanged.
void gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
               const GradcheckOptions& options = {});

/// Checks second derivatives in the same way, by applying `gradcheck` to the function's gradients.
void gradgradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
                   const GradcheckOptions& options = {});

}  // namespace tessera
