#pragma once

#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "autograd/tensor.h"
#include "tests/support/test.h"

namespace tessera::test {

/// With neither set, those of torch.testing.assert_close for the actual tensor's dtype. With one set, the other is 0.
struct Tolerance {
  std::optional<double> rtol;
  std::optional<double> atol;
};

/// Requires equal shapes, and |actual - expected| <= atol + rtol |expected| for every element. Dtypes and devices may
/// differ. An infinity matches only itself, and a NaN only a NaN.
void require_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {},
                   std::source_location where = std::source_location::current());
/// `expected` holds the elements in row-major order.
void require_close(const Tensor& actual, const std::vector<double>& expected, const Tolerance& tolerance = {},
                   std::source_location where = std::source_location::current());

/// What `require_close` would complain of; empty for a match.
std::string mismatch(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance);
std::string mismatch(const Tensor& tensor, const std::vector<double>& expected, const Tolerance& given);

/// |actual - expected| / |expected| in the Euclidean norm: 0 where the two are equal, and NaN if either holds one.
double relative_error(const Tensor& actual, const Tensor& expected);

}  // namespace tessera::test
