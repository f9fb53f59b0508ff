// The sample test of docs/testing.md.

#include "autograd/ops.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

namespace manual_test {

using namespace tessera;

TEST_CASE("relu clears negative values", "[device]") {
  const Tensor x = arange(-1, 2).to(test::device(), DType::f32);
  test::require_close(relu(x), {0, 0, 1});
  REQUIRE_ERROR(x.reshape({2}), "reshape", "[3]");
}

}  // namespace manual_test
